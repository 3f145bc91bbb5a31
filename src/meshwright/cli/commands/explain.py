"""Report what a jitted function copies, sends and keeps.

The program runs until it calls its step, with the target's number of devices and without
allocating its large arrays. The step is compiled by the target's own compiler, and never run.

  meshwright explain train.py --target v5e:8x8 -- --batch 512
"""

import argparse
import os
from typing import Any

from meshwright.cli import outputs, program, verdict


def configure(parser: argparse.ArgumentParser) -> None:
    program.add_arguments(parser)
    parser.add_argument("--all", action="store_true", help="print every finding and table row")


def run(options: argparse.Namespace) -> int:
    from meshwright._jax.extras import require_compiler
    from meshwright.cli.progress import progress
    from meshwright.render.terminal import show

    if target := program.target_of(options):
        require_compiler(target)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA's warnings return as findings

    def analyse(call: Any) -> Any:
        from meshwright.explainer.api import explain_program  # only once the script has JAX

        with progress() as stage:
            return explain_program(call, target, stage)

    def present(report: Any) -> int:
        from meshwright.render.report import view

        try:
            show(view(report, everything=options.all))
        finally:
            outputs.save(options, report)
        return verdict.status(report)

    return program.analyse_program(options, analyse, present)
