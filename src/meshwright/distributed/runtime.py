"""Which process this is. Nothing here is collective, and nothing starts a JAX backend."""

import platform
from dataclasses import dataclass
from typing import Any

from meshwright._jax.imports import can_import
from meshwright.distributed import clusters, startup


@dataclass(frozen=True)
class RuntimeInfo:
    """`backend` is "jax" with several processes and "serial" with one.

    `local_rank` counts the processes on this host.
    """

    backend: str
    rank: int
    size: int
    local_rank: int
    jax_available: bool
    multihost_utils_available: bool


def runtime_info() -> RuntimeInfo:
    """This process's place in the job, as it is now."""
    has_jax = can_import("jax")
    has_utils = has_jax and can_import("jax.experimental.multihost_utils")
    return RuntimeInfo(backend_name(), *startup.identity(), rank_on_host(), has_jax, has_utils)


def process_index() -> int:
    """This process's rank, from 0."""
    return startup.identity()[0]


def process_count() -> int:
    """The number of processes in the job."""
    return startup.identity()[1]


def is_global_master() -> bool:
    """Whether this is rank 0."""
    return process_index() == 0


def print0(*args: Any, **kwargs: Any) -> None:
    """`print`, on rank 0 only."""
    if is_global_master():
        print(*args, **kwargs)


def get_distributed_info_dict() -> dict[str, Any]:
    """The job's shape as JSON-ready values, to store beside a checkpoint."""
    rank, size = startup.identity()
    hosts = job.hosts() if (job := startup.require_job()) else [platform.node()]
    return {
        "enabled": size > 1,
        "backend": backend_name(),
        "rank": rank,
        "size": size,
        "local_rank": rank_on_host(),
        "n_hosts": len(set(hosts)),
        "processes_on_host": hosts.count(hosts[rank]),
    }


def backend_name() -> str:
    return "jax" if process_count() > 1 else "serial"


def rank_on_host() -> int:
    rank, size = startup.identity()
    if startup.seat() is not None:
        return rank
    if (told := clusters.local_rank()) is not None:
        return told
    if size == 1 or (job := startup.current_job()) is None:
        return 0
    hosts = job.hosts()
    return hosts[:rank].count(hosts[rank])
