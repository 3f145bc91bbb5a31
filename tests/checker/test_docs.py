"""Each page's Python blocks run as one script, and print what the text blocks after them show."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["meshes.md", "check.md", "estimate.md"])
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```(python|text)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    code, shown = ("".join(text for kind, text in blocks if kind == k) for k in ("python", "text"))
    # The tests have their eight devices already, and JAX refuses to be told again once started.
    code = re.sub(r"(?m)^jax\.config\.update\(.*", "", code)
    script = tmp_path / "example.py"
    script.write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("meshwright.rules.table._REGISTERED", {})
    exec(compile(code, str(script), "exec"), {"__name__": "example"})
    assert shown and capsys.readouterr().out == shown
