"""A temporary folder that does not outlast its process, however that ends."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SWEEP = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Ctrl-C, or a want of memory, ends a long compile with no chance to clean up.

    So a small process removes the folder when its pipe from this one closes. It has a session of
    its own, out of reach of the terminal's signals.
    """
    with tempfile.TemporaryDirectory(prefix="meshwright-") as folder:
        command = [sys.executable, "-I", "-S", "-c", _SWEEP, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as sweeper:
            try:
                yield Path(folder)
            finally:
                sweeper.kill()  # a forked child may be holding the pipe open
