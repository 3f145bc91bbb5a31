import dataclasses
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshwright as mw

SAMPLE = Path(__file__).parents[1] / "data" / "report-v1.json"


def test_a_saved_version_1_report_opens_whole():
    assert json.loads(mw.Report.load(SAMPLE).to_json()) == json.loads(SAMPLE.read_text())


def test_the_sample_has_something_in_every_list():
    report = mw.Report.load(SAMPLE)
    assert all(value for value in dataclasses.asdict(report).values() if isinstance(value, tuple))


def test_a_report_survives_saving(tmp_path):
    report, path = mw.Report.load(SAMPLE), tmp_path / "résumé of run.json"
    report.save(path)
    assert mw.Report.load(path) == report


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_again_on_windows_opens(tmp_path, encoding):
    (tmp_path / "r.json").write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert mw.Report.load(tmp_path / "r.json") == mw.Report.load(SAMPLE)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": 2}, "format version 2.*\nfix: upgrade"),
        ({"format": "other"}, 'not a "meshwright-report" file'),
        ({"peak_bytes": "big"}, "peak_bytes cannot be 'big'"),
        ({"outputs": [{}]}, r"outputs\[0\].path is missing"),
    ],
)
def test_a_foreign_or_damaged_report_names_the_cause(change, complaint):
    with pytest.raises(mw.MeshwrightError, match=complaint):
        mw.Report.from_json(json.dumps(json.loads(SAMPLE.read_text()) | change))


@given(st.data())
def test_any_damage_gives_a_report_or_a_message(data):
    text = SAMPLE.read_bytes()
    at = data.draw(st.integers(0, len(text)))
    patch = data.draw(st.sampled_from([b"", b"null", b"[]", b"0", b'"', b"\xff", b"}"]))
    try:
        report = mw.Report.from_json(text[:at] + patch + text[at + data.draw(st.integers(0, 9)) :])
    except mw.MeshwrightError as error:
        assert error.fix
    else:
        assert "Findings" in str(report)
