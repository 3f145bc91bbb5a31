"""Usage: hello.py HOW. Joins a job in the given way, and prints what this rank then sees."""

import json
import os
import sys

import jax
import numpy as np

how = sys.argv[1]
place = [os.environ.get(name) for name in ("ADDRESS", "SIZE", "RANK")]
if how == "jax-first":
    jax.distributed.initialize(
        place[0],
        int(place[1]),
        int(place[2]),
        None,
        "deactivate",
        coordinator_bind_address=place[0],
    )

from meshwright import distributed  # noqa: E402

if how == "explicit":
    assert (distributed.n_nodes, distributed.backend) == (1, "serial")
    distributed.initialize(place[0], int(place[1]), int(place[2]))
distributed.initialize()
distributed.initialize()

rank = distributed.rank
assert distributed.bcast(jax.numpy.ones(2) if rank == 0 else None).tolist() == [1, 1]  # first use
large = np.ones(2**16 if how != "jax-first" else 4)  # plain JAX picks gloo's interface by itself
seen = distributed.get_distributed_info_dict() | {
    "jax": [jax.process_index(), jax.process_count()],
    "ranks": distributed.allgather(rank),
    "big": distributed.bcast(2**40 + 1 + rank),
    "sum": distributed.mpi_sum_jax(large * rank)[0][-1],
}
os.write(1, f"\nseen {json.dumps(seen)}\n".encode())

if how == "explicit":
    jax.distributed.shutdown()
    try:
        distributed.barrier()
    except distributed.DistributedError as error:
        print(error)
