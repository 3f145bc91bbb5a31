"""Forks the ranks of a job for each line on stdin, so that JAX is imported only once.

The ranks leave through the interpreter's ordinary exit, with its hooks and handlers.
"""

import json
import os
import runpy
import signal
import sys
import time

import jax  # noqa: F401


def wait(pids, ignore):
    statuses, deadline = [None] * len(pids), time.monotonic() + 60
    running = set(range(len(pids)))
    while running - {ignore} and time.monotonic() < deadline:
        time.sleep(0.02)
        for rank in list(running):
            pid, status = os.waitpid(pids[rank], os.WNOHANG)
            if pid:
                statuses[rank] = os.waitstatus_to_exitcode(status)
                running.remove(rank)
    for rank in running:
        os.kill(pids[rank], signal.SIGKILL)
        os.waitpid(pids[rank], 0)
    return statuses


def serve():
    """Returns a rank's arguments in that rank, and None in the nursery."""
    for line in sys.stdin:
        argv, envs, folder, ignore = json.loads(line)
        pids = []
        for rank, env in enumerate(envs):
            if (pid := os.fork()) == 0:
                output = os.open(f"{folder}/{rank}", os.O_WRONLY | os.O_CREAT)
                os.dup2(output, 1)
                os.dup2(output, 2)
                os.environ.update(env)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                return argv
            pids.append(pid)
        print(json.dumps(wait(pids, ignore)), flush=True)
    return None


if argv := serve():
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
