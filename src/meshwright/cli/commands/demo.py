"""Find the faults in a small training script, on eight simulated devices."""

import argparse
import shlex
from pathlib import Path

import meshwright.demo

SCRIPT = Path(meshwright.demo.__file__).with_name("train.py")
TARGET = "cpu:8"


def configure(parser: argparse.ArgumentParser) -> None:
    """The demo takes no options."""


def run(options: argparse.Namespace) -> int:
    from meshwright.capture.session import capture
    from meshwright.explainer.api import explain_program
    from meshwright.hardware.target import parse_target
    from meshwright.render.report import summary
    from meshwright.render.terminal import finding_view, show

    target = parse_target(TARGET)

    report = capture(str(SCRIPT), lambda call: explain_program(call, target), target=target).result
    show(summary(report))
    for finding in report.findings:
        if finding.severity != "note":
            print()
            show(finding_view(finding))
    print("\nThat was an ordinary script, compiled just now and never run. For the full report:")
    print(f"  meshwright explain {shlex.quote(str(SCRIPT))} --target {TARGET}")
    return 0
