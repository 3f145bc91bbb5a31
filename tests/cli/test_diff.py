import dataclasses
import json
from pathlib import Path

import pytest

import meshwright as mw
from meshwright.cli.main import main
from meshwright.gates.results import costs_of
from tests.gates.steps import GATHER, NARROW, estimate_of, flat, plan_of, report_of

CHECKED = Path(__file__).parents[1] / "checker" / "samples" / "check-v1.json"


@pytest.fixture
def diff(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(old, new, *words):
        old.save("état ancien.json")
        new.save("new.json")
        status = main(["diff", "état ancien.json", "new.json", *words])
        return status, flat("".join(capsys.readouterr()))

    return run


def with_gathers(*changes):
    """The sound report with some all-gathers added."""
    gather = next(c for c in report_of("gathers").collectives if c.kind == "all-gather")
    added = tuple(dataclasses.replace(gather, **change) for change in changes)
    return dataclasses.replace(report_of("sound"), collectives=added)


@pytest.mark.parametrize("result_of", [report_of, estimate_of, plan_of])
def test_a_new_all_gather_fails_even_with_a_tolerance(diff, result_of):
    status, output = diff(result_of("sound"), result_of("gathers"), "--tolerance", "500%")
    assert status == 1 and "all-gather over data 0 runs 1 run new regression" in output
    assert output.count(GATHER) == 1 and "fix: " in output


@pytest.mark.parametrize(("version", "shown"), [("narrows", NARROW), ("undonated", "not donated")])
def test_a_lost_donation_fails_whatever_the_tolerance(diff, version, shown):
    status, output = diff(report_of("sound"), report_of(version), "--tolerance", "1TB")
    assert status == 1 and "donations lost" in output and shown in output


def test_an_estimate_shows_a_lost_donation_as_new_buffers(diff):
    status, output = diff(estimate_of("sound"), estimate_of("undonated"))
    assert status == 1 and "results in new buffers 4 B 128 KiB" in output


@pytest.mark.parametrize("result_of", [report_of, estimate_of, plan_of])
def test_comments_above_the_lines_are_no_regression(diff, result_of):
    old, new = result_of("sound"), result_of("moved")
    before, after = (costs_of(result).collectives[0].source.line for result in (old, new))
    assert after == before + 4
    status, output = diff(old, new)
    assert status == 0 and output.endswith("no regression, and no figure changed")


@pytest.mark.parametrize("version", ["gathers", "narrows"])
def test_a_comment_above_a_fault_that_was_already_there_is_no_regression(diff, version):
    text = report_of(version).to_json()
    moved = json.loads(
        text, object_hook=lambda o: o | {"line": o["line"] + 1} if "line" in o else o
    )
    assert diff(report_of(version), mw.Report.from_json(json.dumps(moved)))[0] == 0


def test_an_improvement_is_shown_and_passes(diff):
    status, output = diff(report_of("gathers"), report_of("sound"))
    assert status == 0 and "1 run 0 runs gone better" in output


@pytest.mark.parametrize(
    ("tolerances", "status"),
    [([], 1), (["10%"], 0), (["9.9 %"], 1), (["0.1"], 0), (["100B"], 0), (["99 b"], 1),
     (["1%", "1kB"], 0), (["10"], 2), (["-1%"], 2), (["1%", "2%"], 2)],
)  # fmt: skip
def test_growth_within_the_tolerance_passes(diff, tolerances, status):
    old, new = (dataclasses.replace(report_of("sound"), peak_bytes=n) for n in (1000, 1100))
    assert diff(old, new, *(f"--tolerance={typed}" for typed in tolerances))[0] == status


def test_the_same_bytes_in_more_runs_are_a_regression(diff):
    old, new = with_gathers({"wire_bytes": 8000}), with_gathers({"wire_bytes": 80, "count": 100})
    status, output = diff(old, new, "--tolerance", "1kB")
    assert status == 1 and "1 run 100 runs" in output


def test_among_old_all_gathers_the_new_one_is_blamed(diff):
    first, second = ({"source": mw.Source("a.py", n), "shape": f"f32[{n}]"} for n in (1, 2))
    output = diff(with_gathers(first), with_gathers(first, second))[1]
    assert "a.py:2" in output and "a.py:1" not in output
    output = diff(with_gathers(first), with_gathers(first, second | {"shape": "f32[1]"}))[1]
    assert "a.py:1" in output and "a.py:2" in output and "cannot be told" in output


def test_a_figure_that_becomes_unknown_is_a_regression(diff):
    status, output = diff(with_gathers({}), with_gathers({"count": None}), "--tolerance", "1TB")
    assert status == 1 and "data decides how often" in output
    blind = dataclasses.replace(report_of("sound"), peak_bytes=None, memory=None)
    assert diff(report_of("sound"), blind)[0] == 1
    status, output = diff(blind, report_of("sound"))
    assert status == 0 and "memory at the peak is unknown, so it is not compared" in output


def test_checks_are_compared_by_their_findings_less_those_ignored(diff):
    faulty = mw.CheckResult.load(CHECKED)
    sound = dataclasses.replace(faulty, findings=())
    status, output = diff(sound, faulty, "--tolerance", "1TB")
    assert status == 1 and "fix: replace `a.T @ a`" in output
    assert diff(faulty, faulty)[0] == diff(faulty, sound)[0] == 0
    Path("pyproject.toml").write_text('[tool.meshwright]\nignore = ["ambiguous-product"]')
    status, output = diff(sound, faulty)
    assert status == 0 and "1 finding silenced" in output


def test_another_target_is_said_and_another_analysis_is_refused(diff):
    report = report_of("sound")
    status, output = diff(report, dataclasses.replace(report, target="cpu:16"))
    assert status == 0 and "the target was cpu:8, and is now cpu:16" in output
    status, output = diff(report, estimate_of("sound"))
    assert status == 2 and "save both with the same command" in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_output(diff, capsys, encoding):
    _, clean = diff(report_of("sound"), report_of("gathers"))
    Path("new.json").write_text(report_of("gathers").to_json(), encoding, newline="\r\n")
    assert main(["diff", "état ancien.json", "new.json"]) == 1
    assert flat(capsys.readouterr().out) == clean


def test_a_file_that_is_missing_or_foreign_is_named(tmp_path, capsys):
    (tmp_path / "package.json").write_text('{"name": "app"}')
    for name, complaint in (("package.json", "is not a"), ("absent.json", "No such file")):
        assert main(["diff", str(CHECKED), str(tmp_path / name)]) == 2
        assert complaint in flat(capsys.readouterr().err)
