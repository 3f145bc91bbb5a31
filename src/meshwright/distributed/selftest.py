"""A short trial of each way in which ranks talk, with answers that can be worked out alone."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from meshwright import distributed


@dataclass(frozen=True, slots=True)
class Trial:
    """`seconds` is for a repeat, without the first call's compile."""

    name: str
    passed: bool
    seconds: float


def run_trials() -> list[Trial]:
    """Every rank calls this, and gets the same verdicts."""
    import jax
    import numpy as np

    rank, size = distributed.process_index(), distributed.process_count()
    message = {"text": "hello", "number": 2**40 + 1}
    ramp = np.arange(2**19, dtype=np.int64) + 2**40

    def own_collective() -> bool:
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("all",))
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("all"))
        values = np.arange(mesh.size, dtype=np.int32)
        array = jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
        return distributed.device_get_tree(array.sum()) == values.sum()

    def barrier() -> bool:
        distributed.barrier("self-test")
        return True

    trials: dict[str, Callable[[], object]] = {
        "barrier": barrier,
        "broadcast": lambda: distributed.bcast(None if rank else message) == message,
        "allgather": lambda: distributed.allgather(rank) == tuple(range(size)),
        "sum of 4 MiB": lambda: np.array_equal(
            distributed.mpi_sum_jax(ramp + rank)[0], ramp * size + sum(range(size))
        ),
        "sum over all devices": own_collective,
    }
    results = []
    for name, trial in trials.items():
        first = trial()
        began = time.perf_counter()
        second = trial()
        seconds = time.perf_counter() - began
        results.append(Trial(name, not distributed.mpi_any(not (first and second)), seconds))
    return results
