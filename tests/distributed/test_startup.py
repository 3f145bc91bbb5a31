import json
import os
import re
import shutil
import socket
import sys

import jax
import pytest

from meshwright import MeshwrightError, distributed
from meshwright.distributed import addresses, clusters, startup
from tests.distributed.jobs import PROGRAMS, run

OPEN_MPI = "--oversubscribe --bind-to none --mca oob_tcp_if_include lo"
MPIEXECS = {"mpiexec.openmpi": OPEN_MPI, "mpiexec.mpich": "-hosts 127.0.0.1"}
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}


def assert_one_job(output, size):
    seen = sorted(map(json.loads, re.findall(r"seen (\{.*\})", output)), key=lambda it: it["rank"])
    shared = {"enabled": True, "backend": "jax", "size": size, "n_hosts": 1}
    shared |= {"processes_on_host": size, "ranks": list(range(size)), "big": 2**40 + 1}
    assert seen == [
        shared | {"rank": r, "local_rank": r, "jax": [r, size], "sum": sum(range(size))}
        for r in range(size)
    ], output


def assert_all_well(ranks):
    assert_one_job("".join(rank.output for rank in ranks), len(ranks))
    assert [rank.status for rank in ranks] == [0] * len(ranks)


def test_explicit_arguments_on_four_ranks(by_hand):
    ranks = by_hand("hello.py", "explicit", size=4)
    assert_all_well(ranks)
    assert "rank 3 made a call after jax.distributed was shut down" in ranks[3].output


def test_helpers_work_after_a_plain_jax_initialize(by_hand):
    assert_all_well(by_hand("hello.py", "jax-first", size=2))


def test_slurm(by_hand):
    def variables(rank, address):
        place = {"SLURM_NTASKS": "2", "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}
        return SLURM | place | {"JAX_COORDINATOR_PORT": address.partition(":")[2]}

    assert_all_well(by_hand("hello.py", "detect", size=2, variables=variables))


@pytest.mark.parametrize("mpiexec", MPIEXECS)
def test_mpiexec(mpiexec):
    if shutil.which(mpiexec) is None:
        pytest.skip(f"needs {mpiexec}")
    env = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    wrapper = ["sh", "-c", '"$@"; exit', "sh"]  # gives each rank a parent of its own
    command = [mpiexec, *MPIEXECS[mpiexec].split(), "-n", 2, *wrapper, sys.executable]
    status, output = run(*command, PROGRAMS / "hello.py", "detect", env=env)
    assert_one_job(output, 2)
    assert status == 0


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setattr(startup, "_alone", False)
    return lambda given: [monkeypatch.setenv(name, value) for name, value in given.items()]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (SLURM, ("Slurm", 3, 4)),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "8"}, ("Slurm", 3, 8)),
        (SLURM | {"PMI_RANK": "3", "PMI_SIZE": "4"}, ("Slurm", 3, 4)),
        (SLURM | {"PMI_RANK": "5", "PMI_SIZE": "6", "MPI_LOCALNRANKS": "3"}, ("MPICH", 5, 6)),
        (SLURM | {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, ("Open MPI", 1, 2)),
        (SLURM | {"SLURM_STEP_ID": "4294967290"}, None),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),
    ],
)
def test_the_innermost_launcher_is_detected(variables, given, expected):
    variables(given)
    found = clusters.detect()
    assert (found and (found.starter, found.rank, found.size)) == expected


def test_one_of_several_never_acts_alone_unless_told_to(variables):
    variables(SLURM)
    assert (distributed.rank, distributed.n_nodes, distributed.local_rank) == (3, 4, 1)
    with pytest.raises(MeshwrightError, match="one of 4 processes, but it has not joined"):
        distributed.barrier()
    distributed.initialize(num_processes=1)
    distributed.initialize()
    assert distributed.allgather("alone") == ("alone",)


@pytest.mark.parametrize(
    ("given", "arguments", "message"),
    [
        ({}, {"num_processes": 2}, "was not given coordinator_address or process_id"),
        ({}, {"coordinator_address": "localhost:1", "num_processes": 2, "process_id": 2}, "0 <="),
        ({"PMI_SIZE": "2"}, {}, "PMI_RANK is None"),
        (SLURM, {}, "JAX has already started its devices"),
    ],
)
def test_a_job_that_cannot_be_joined_says_why(variables, given, arguments, message):
    jax.devices()
    variables(given)
    with pytest.raises(MeshwrightError, match=message):
        distributed.initialize(**arguments)


def test_mpich_on_several_hosts_needs_an_address_or_mpi4py(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(MeshwrightError, match="set JAX_COORDINATOR_ADDRESS"):
        clusters.rendezvous(clusters.Launch("MPICH", 1, 2, on_one_host=False))


def test_a_busy_port_and_a_bad_address_are_refused():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(MeshwrightError, match="it is in use"):
            addresses.require_free(address)
    for bad in "node1", "node1:", ":80", "node1:99999":
        with pytest.raises(MeshwrightError, match="host and a free port"):
            addresses.split(bad)


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ({}, 1),
        ({"OMP_NUM_THREADS": "4,2"}, 4),
        ({"OMP_NUM_THREADS": "4", "PBS_NCPUS": "6"}, 6),
        ({"OMP_NUM_THREADS": "4", "SLURM_CPUS_PER_TASK": "8"}, 8),
        ({"OMP_NUM_THREADS": "4", "SLURM_CPUS_PER_TASK": "many"}, 4),
        ({"OMP_NUM_THREADS": "0"}, 1),
    ],
)
def test_cpus_per_task(monkeypatch, variables, given, count):
    for name in "OMP_NUM_THREADS", "NCPUS":
        monkeypatch.delenv(name, raising=False)
    variables(given)
    assert distributed.detect_cpus_per_task() == count
