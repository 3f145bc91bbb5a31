import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshwright as mw

SAMPLE = Path(__file__).parents[1] / "data" / "report-v1.json"


def without_additions(new, old):
    """`new` less the fields that were added after `old` was saved."""
    if isinstance(old, dict):
        return {key: without_additions(new[key], old[key]) for key in old}
    if isinstance(old, list):
        return [without_additions(*pair) for pair in zip(new, old, strict=True)]
    return new


def test_a_saved_version_1_report_opens_whole():
    saved = json.loads(SAMPLE.read_text())
    assert without_additions(json.loads(mw.Report.load(SAMPLE).to_json()), saved) == saved


def test_the_sample_has_something_in_every_list():
    saved = json.loads(SAMPLE.read_text())
    assert all(value for value in saved.values() if isinstance(value, list))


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
