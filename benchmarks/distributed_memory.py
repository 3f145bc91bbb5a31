"""Rank 0's memory over 50,000 small calls. Rank 0 hosts the coordination service. Linux only.

meshwright run -n 2 benchmarks/distributed_memory.py
"""

import os
from pathlib import Path

import numpy as np

from meshwright import distributed

CALLS, EVERY = 50_000, 10_000
KINDS = (
    lambda number: distributed.barrier(),
    lambda number: distributed.barrier(f"step {number}"),
    lambda number: distributed.bcast({"step": number}),
    lambda number: distributed.allgather(os.urandom(1000)),
    lambda number: distributed.mpi_sum_jax(np.ones(100)),
)


def resident_mib() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def main() -> None:
    distributed.initialize()
    for number in range(-2000, CALLS + 1):  # the first calls fill the allocators' pools
        KINDS[number % len(KINDS)](number)
        if number % EVERY == 0:
            distributed.print0(f"{number:6} calls  {resident_mib():.1f} MiB")


if __name__ == "__main__":
    main()
