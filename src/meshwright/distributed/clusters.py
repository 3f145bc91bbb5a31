"""What `srun` and `mpiexec` tell a process through its environment."""

import importlib.util
import itertools
import os
import socket
import struct
import zlib
from dataclasses import dataclass
from typing import Any

from meshwright.model.errors import MeshwrightError

LOOPBACK = "127.0.0.1"
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
    "LOCAL_RANK",
    "JAX_LOCAL_PROCESS_RANK",
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True, slots=True)
class Launch:
    """This process's place among those that `starter` began."""

    starter: str
    rank: int
    size: int
    on_one_host: bool


def detect() -> Launch | None:
    """MPI goes first: inside a Slurm job, its ranks inherit the variables of Slurm's task."""
    env = os.environ
    if "OMPI_COMM_WORLD_SIZE" in env:
        names = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
        return _read("Open MPI", *names)
    # A batch script and salloc's shell have Slurm's variables too, but are not tasks of a step.
    step = env.get("SLURM_STEP_ID", "0")
    in_step = "SLURM_STEP_NODELIST" in env and step.isdigit() and int(step) < _FIRST_SPECIAL_STEP
    if "PMI_SIZE" in env and ("MPI_LOCALNRANKS" in env or not in_step):
        return _read("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
    if in_step:
        size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
        one_node = not set(env["SLURM_STEP_NODELIST"]) & set(",[")
        return _read("Slurm", "SLURM_PROCID", size, size if one_node else "")
    return None


def _read(starter: str, rank_name: str, size_name: str, local_size_name: str) -> Launch:
    rank, size = _integer(rank_name), _integer(size_name)
    if rank is None or size is None or not rank < size:
        raise MeshwrightError(
            f"{starter}'s variables do not name a rank: {rank_name} is "
            f"{os.environ.get(rank_name)!r} and {size_name} is {os.environ.get(size_name)!r}",
            "unset them, or pass coordinator_address, num_processes and process_id to initialize()",
        )
    return Launch(starter, rank, size, _integer(local_size_name) == size)


def _integer(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def local_rank() -> int | None:
    return next((found for name in _LOCAL_RANKS if (found := _integer(name)) is not None), None)


def detect_cpus_per_task() -> int:
    """The cores given to this process by Slurm, PBS or `OMP_NUM_THREADS`, or else 1."""
    for name in ("SLURM_CPUS_PER_TASK", "PBS_NCPUS", "NCPUS", "PBS_NUM_PPN", "OMP_NUM_THREADS"):
        # OpenMP allows a list, one count for each level of nesting.
        first = os.environ.get(name, "").partition(",")[0].strip()
        if first.isdecimal() and int(first) > 0:
            return int(first)
    return 1


def visible_gpus() -> list[str] | None:
    """The entries of `CUDA_VISIBLE_DEVICES`, which end at a negative one. None if it is unset."""
    if (text := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    entries = (entry.strip() for entry in text.split(","))
    return list(itertools.takewhile(lambda entry: entry and not entry.startswith("-"), entries))


def rendezvous(launch: Launch) -> dict[str, Any]:
    """The arguments with which JAX finds the coordinator, where the user has named none."""
    if launch.on_one_host:
        # Above the ports that Linux hands out by itself.
        port = os.environ.get("JAX_COORDINATOR_PORT") or 61000 + zlib.crc32(_job_id(launch)) % 4500
        return {"coordinator_address": f"{LOOPBACK}:{port}"}
    if launch.starter == "Slurm":
        return {"cluster_detection_method": "slurm"}
    if "OMPI_MCA_orte_hnp_uri" in os.environ:
        return {"cluster_detection_method": "ompi"}
    if importlib.util.find_spec("mpi4py"):
        return {"cluster_detection_method": "mpi4py"}
    raise MeshwrightError(
        f"{launch.starter} does not tell rank {launch.rank} which host rank 0 is on",
        "set JAX_COORDINATOR_ADDRESS=HOST:PORT to rank 0's host and a free port, or install mpi4py",
    )


def _job_id(launch: Launch) -> bytes:
    """Something that the ranks of a job on one host share, and other jobs do not."""
    if launch.starter == "Slurm":
        return f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}".encode()
    for name in ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"):
        if name in os.environ:
            return os.environ[name].encode()
    # MPICH has no job id. Its proxy made our PMI socket, even if a wrapper is our parent.
    try:
        with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as pmi:
            peer = pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        proxy, _, _ = struct.unpack("3i", peer)
    except (KeyError, ValueError, OSError, AttributeError):
        proxy = os.getppid()
    return str(proxy).encode()
