import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from meshwright import testing
from tests.distributed.jobs import CLUSTER_PREFIXES, PROGRAMS, Ended, free_address
from tests.distributed.shared_job import run_bodies


def pytest_collection_modifyitems(items):
    """Workers steal tests from the end of a queue. At its start, these share one job a size."""
    items.sort(key=lambda item: "shared_job" not in item.fixturenames)


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    for name in list(os.environ):
        if name.startswith(CLUSTER_PREFIXES):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def shared_job(request):
    """A function from a size to the failures of each `on_ranks` test that pytest selected."""
    outcomes = {}

    def failures(size):
        if size not in outcomes:
            bodies = [
                item.function.body
                for item in request.session.items
                if "shared_job" in item.fixturenames and item.callspec.params["size"] == size
            ]
            names = [(body.__module__, body.__name__) for body in bodies]
            outcomes[size] = {name: ["the job failed: see the first test"] for name in names}
            ranks = testing.run_on_processes(run_bodies, size, [names], devices_per_process=2)
            outcomes[size] = {name: [r[name] for r in ranks if r[name]] for name in names}
        return outcomes[size]

    return failures


@pytest.fixture(scope="session")
def by_hand(tmp_path_factory):
    """Run a program as ranks that no launcher watches over, and return how each ended."""
    command = [sys.executable, PROGRAMS / "nursery.py"]
    env = {k: v for k, v in os.environ.items() if not k.startswith(CLUSTER_PREFIXES)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as nursery:

        def run(program, *args, size=3, variables=None, ignore=None):
            folder, address = tmp_path_factory.mktemp("job"), free_address()
            envs = [{"ADDRESS": address, "SIZE": str(size), "RANK": str(r)} for r in range(size)]
            if variables is not None:
                envs = [env | variables(rank, address) for rank, env in enumerate(envs)]
            argv = [str(PROGRAMS / program), *map(str, args)]
            print(json.dumps([argv, envs, str(folder), ignore]), file=nursery.stdin, flush=True)
            statuses = json.loads(nursery.stdout.readline())
            return [Ended(it, Path(folder, str(r)).read_text()) for r, it in enumerate(statuses)]

        yield run
