import json

import pytest

import meshwright as mw
from meshwright.cli.main import main

PROGRAM = """
import jax


def program():
    x, w = jax.ShapeDtypeStruct((4096, 512), "float32"), jax.ShapeDtypeStruct((512, 512), "float32")
    return (lambda x, params: x @ params["w"]), (x, {"w": w})
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(PROGRAM)
    monkeypatch.chdir(tmp_path)
    return lambda *words: main(["plan", "model.py:program", "--target", "h100:8", *words])


def test_it_prints_and_saves_a_plan_with_the_mesh_and_pins_asked_for(plan, tmp_path, capsys):
    pins = "--pin", "params.w=P(None, 'model')", "--pin", "x=(data,model)"
    assert plan("--mesh", "data=-1, model=2", *pins, "--json", "p.json", "--html", "p.html") == 0
    saved = mw.Plan.load(tmp_path / "p.json")
    assert saved.mesh_shape == {"data": 4, "model": 2}
    assert [a.layout for a in saved.arguments] == [(("data", "model"), ()), ((), ("model",))]
    assert capsys.readouterr().out == f"{saved}\n"
    assert json.loads((tmp_path / "p.json").read_text())["version"] == 1
    assert "params" in (tmp_path / "p.html").read_text()


def test_no_fit_is_status_1_and_saves_nothing(plan, tmp_path, capsys):
    assert plan("--memory", "1.5 MiB", "--json", "p.json") == 1
    assert "the smallest target" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "p.json").exists()


@pytest.mark.parametrize(
    "words", [("--mesh", "4x2"), ("--mesh", "a=2,a=4"), ("--pin", "x"), ("--pin", "x=(a")]
)
def test_a_flag_that_cannot_be_read_is_status_2(plan, words, capsys):
    assert plan(*words) == 2
    assert f"cannot read {' '.join(words)}" in capsys.readouterr().err
