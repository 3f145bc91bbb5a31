import contextlib
import dataclasses
import io
import json
import sys

import jax
import pytest

from meshwright import MeshwrightError, distributed
from meshwright.distributed import timeouts
from tests.distributed.jobs import run
from tests.distributed.shared_job import on_ranks


@on_ranks()
def test_identity_agrees_with_jax():
    rank, size = jax.process_index(), jax.process_count()
    backend = "jax" if size > 1 else "serial"
    info = distributed.runtime_info()
    assert info == distributed.RuntimeInfo(backend, rank, size, rank, True, True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.rank = 5
    assert (distributed.process_index(), distributed.process_count()) == (rank, size)
    assert (distributed.rank, distributed.node_number, distributed.local_rank) == (rank,) * 3
    assert (distributed.n_nodes, distributed.backend) == (size, backend)
    assert distributed.available is (size > 1)
    assert distributed.is_master() is distributed.is_global_master() is (rank == 0)
    assert distributed.detect_cpus_per_task() >= 1
    assert json.loads(json.dumps(distributed.get_distributed_info_dict())) == {
        "enabled": size > 1,
        "backend": backend,
        "rank": rank,
        "size": size,
        "local_rank": rank,
        "n_hosts": 1,
        "processes_on_host": size,
    }


@on_ranks()
def test_only_rank_0_prints():
    with contextlib.redirect_stdout(io.StringIO()) as out:
        distributed.print0("a", "b", sep="-")
        assert distributed.check_distributed(extended=False) is None
    if distributed.rank:
        assert out.getvalue() == ""
    else:
        assert out.getvalue().startswith("a-b\n")
        assert f"n_processes {distributed.n_nodes}" in " ".join(out.getvalue().split())
        assert "hostname" not in out.getvalue()


@on_ranks()
def test_check_distributed_returns_strings():
    details = distributed.check_distributed(return_dict=True)
    assert {type(value) for value in details.values()} == {str}
    assert details["jax_local_device_count"] == "2"
    assert details["jax_global_device_count"] == str(2 * distributed.n_nodes)
    assert details["jax_local_gpu_count"] == "0"


@on_ranks()
def test_initialize_is_idempotent_and_refuses_another_place():
    size = distributed.n_nodes
    distributed.initialize()
    distributed.initialize(num_processes=size, process_id=distributed.rank)
    with pytest.raises(MeshwrightError, match=f"is already rank {distributed.rank} of {size}"):
        distributed.initialize(num_processes=9)


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"SLURM_GPUS": "a100:4,h100:2"}, "6"),
        ({"CUDA_VISIBLE_DEVICES": "3"}, "1"),
        ({"CUDA_VISIBLE_DEVICES": "0,1,-1,2"}, "2"),
        ({}, "unknown"),
    ],
)
def test_allocated_gpus_are_counted(monkeypatch, variables, count):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert distributed.check_distributed(True)["total_gpus_allocated (env)"] == count


def test_the_innermost_timeout_wins(monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_TIMEOUT", "7")
    with distributed.timeout(1), distributed.timeout(2):
        assert timeouts.current_timeout() == 2
    assert timeouts.current_timeout() == 7
    monkeypatch.setenv("MESHWRIGHT_TIMEOUT", "soon")
    with pytest.raises(MeshwrightError, match="MESHWRIGHT_TIMEOUT is 'soon'"):
        distributed.initialize()
    for bad in 0, -1, float("nan"), None:
        with pytest.raises(MeshwrightError, match="positive number"), distributed.timeout(bad):
            pass


def test_everything_works_serially_without_jax_or_numpy():
    program = """
import sys
sys.modules["jax"] = sys.modules["numpy"] = None
from meshwright.distributed import *
initialize(); barrier(); assert_same(1)
assert runtime_info() == RuntimeInfo("serial", 0, 1, 0, False, False)
assert (available, backend, rank, n_nodes, node_number, local_rank) == (False, "serial", 0, 1, 0, 0)
tree = {"a": [1, 2.5]}
assert allgather(tree) == gather(tree) == (tree,) and mpi_any(1) is True
assert mpi_sum_jax(tree) == mpi_mean_jax(tree) == (tree, None)
assert bcast(tree) == device_get_tree(tree) == block_until_ready_tree(tree) == tree
assert safe_replicate_for_io(tree, replicate_to_all_processes=True) == tree
assert get_distributed_info_dict()["n_hosts"] == 1
print0(check_distributed(True)["jax_default_backend"])
"""
    assert run(sys.executable, "-c", program) == (0, "none\n")


def test_importing_and_asking_start_no_backend():
    program = """
import sys
from meshwright import distributed
assert not sys.modules.keys() & {"jax", "numpy"}
distributed.initialize(); distributed.runtime_info(); distributed.get_distributed_info_dict()
import jax
jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count())
"""
    assert run(sys.executable, "-c", program) == (0, "3\n")
