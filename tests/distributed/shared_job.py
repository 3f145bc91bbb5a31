"""Tests that run on 1, 2 and 3 real processes, all of them in one job for each size."""

import importlib
import traceback

import pytest

from meshwright import distributed
from meshwright.distributed import startup


def on_ranks(*sizes):
    """Run the test on every rank of a job of each size. Each rank has two devices."""

    def decorate(body):
        @pytest.mark.parametrize("size", sizes or (1, 2, 3))
        def test(size, shared_job):
            failures = shared_job(size)[body.__module__, body.__name__]
            assert not failures, "\n".join(failures)

        test.body = body
        return test

    return decorate


def run_bodies(names):
    failures = {}
    for module, name in names:
        try:
            getattr(importlib.import_module(module), name).body()
            failures[module, name] = ""
        except (Exception, pytest.fail.Exception):
            if distributed.available and startup.current_job().watchdog.alarmed:
                print(*filter(None, failures.values()))
                raise
            failures[module, name] = f"rank {distributed.rank}: {traceback.format_exc()}"
    return failures
