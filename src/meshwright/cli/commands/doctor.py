"""Show the runtime, devices and extras, and test collectives between processes.

On its own it starts two local processes for the test. Under srun, mpiexec or meshwright run it
tests that job instead:

  srun -N 4 meshwright doctor
"""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def run(options: argparse.Namespace) -> int:
    from meshwright import distributed
    from meshwright.distributed.checkup import examine
    from meshwright.render.processes import checkup_view
    from meshwright.render.terminal import show

    checkup = examine()
    if distributed.is_master() or checkup.problems:
        show(checkup_view(checkup))
    return 0 if checkup.healthy else 1
