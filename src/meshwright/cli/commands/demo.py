"""Find the faults in a small training script on eight simulated devices, and plan it."""

import argparse
import shlex
from pathlib import Path
from typing import Any

import meshwright.demo

SCRIPT = Path(meshwright.demo.__file__).with_name("train.py")
TARGET = "cpu:8"


def configure(parser: argparse.ArgumentParser) -> None:
    """The demo takes no options."""


def run(options: argparse.Namespace) -> int:
    from meshwright.capture.session import capture
    from meshwright.explainer.api import explain_program
    from meshwright.hardware.target import parse_target
    from meshwright.planner.api import Options, plan_program
    from meshwright.render import plan as plans
    from meshwright.render.report import summary
    from meshwright.render.terminal import finding_view, show

    target = parse_target(TARGET)

    def analyse(call: Any) -> Any:
        return explain_program(call, target), plan_program(call, Options(target))

    report, plan = capture(str(SCRIPT), analyse, target=target).result
    show(summary(report))
    for finding in report.findings:
        if finding.severity != "note":
            print()
            show(finding_view(finding))
    print("\nThat was an ordinary script, compiled just now and never run. For the full results:")
    for command in "explain", "plan":
        print(f"  meshwright {command} {shlex.quote(str(SCRIPT))} --target {TARGET}")
    print()
    show(plans.summary(plan))
    return 0
