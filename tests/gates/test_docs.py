"""The page's Python blocks make one test file, whose tests pass."""

import inspect
import re
import runpy
from pathlib import Path

from meshwright.gates.settings import load_settings
from meshwright.testing.snapshots import Snapshots

PAGE = (Path(__file__).parents[2] / "docs" / "gates.md").read_text("utf-8")


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL))


def test_the_examples_pass_and_print_what_the_page_shows(
    tmp_path, monkeypatch, capsys, meshwright_devices
):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "test_step.py").write_text(blocks("python"))
    tests = {name: f for name, f in runpy.run_path(str(file)).items() if name.startswith("test_")}
    assert capsys.readouterr().out == blocks("text") and len(tests) == 4
    for name, test in tests.items():
        wanted = inspect.signature(test).parameters
        for update in (True, False) if "meshwright_snapshot" in wanted else (False,):
            fixtures = {
                "meshwright_devices": meshwright_devices,
                "meshwright_snapshot": Snapshots(file, name, update=update, tell=print),
            }
            test(*(fixtures[fixture] for fixture in wanted))


def test_the_settings_are_valid(tmp_path):
    (tmp_path / "pyproject.toml").write_text(blocks("toml"))
    assert load_settings(tmp_path / "pyproject.toml").budgets_for("decode")["seconds"] == 0.02
