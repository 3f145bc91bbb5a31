"""The manual's examples run, and its lists of codes are whole."""

import functools
import re
import typing
from pathlib import Path

import pytest

from meshwright import distributed
from meshwright.explainer import report

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/explain.md"])
def test_the_examples_run(page, capsys, monkeypatch):
    alone = functools.partial(distributed.initialize, cluster_detection_method="deactivate")
    monkeypatch.setattr(distributed, "initialize", alone)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for example in examples:
        exec(compile(example, page, "exec"), {"__name__": "example"})
    assert capsys.readouterr().out


def test_every_code_and_reason_of_explain_is_documented():
    sources = "".join(
        f.read_text() for f in (ROOT / "src/meshwright/explainer/findings").glob("*.py")
    )
    codes = set(re.findall(r'(?:code ?= ?|return \(\s+)"([a-z]+(?:-[a-z]+)+)"', sources))
    reasons = {*typing.get_args(report.CopyReason), *typing.get_args(report.DonationReason)}
    rows = set(re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/findings.md").read_text(), re.M))
    assert len(codes) > 8
    assert codes | reasons <= rows


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
