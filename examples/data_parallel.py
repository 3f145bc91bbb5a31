"""Train a small network with the batch split over every device of every process.

    python examples/data_parallel.py one.npz
    meshwright run -n 2 examples/data_parallel.py two.npz

Both files hold the same weights, up to rounding. The script also runs under srun and mpiexec.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

from meshwright import distributed

BATCH, FEATURES, HIDDEN, STEPS = 96, 24, 48, 60


def loss(weights, x, y):
    return jnp.mean((jnp.tanh(x @ weights["hidden"]) @ weights["out"] - y) ** 2)


def step(weights, x, y):
    value, gradients = jax.value_and_grad(loss)(weights, x, y)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients), value


def own_rows(number):
    """This process's part of a batch. A real program would read only these rows from disk."""
    x = np.random.default_rng(number).normal(size=(BATCH, FEATURES)).astype(np.float32)
    mine = np.split(x, distributed.process_count())[distributed.process_index()]
    return mine, np.sin(mine[:, 0]) + mine[:, 1]


def main(path):
    distributed.initialize()
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    rows = jax.NamedSharding(mesh, jax.P("data"))

    start = None
    if distributed.is_master():
        random = np.random.default_rng(0)
        shapes = {"hidden": (FEATURES, HIDDEN), "out": (HIDDEN,)}
        start = {name: random.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    # The weights are split too, so no process holds all of them.
    weights = jax.device_put(distributed.bcast(start), rows)

    train = jax.jit(step, out_shardings=(rows, None), donate_argnums=0)
    for number in range(STEPS):
        x, y = (jax.make_array_from_process_local_data(rows, part) for part in own_rows(number))
        weights, value = train(weights, x, y)
        if number % 20 == 0 or number == STEPS - 1:
            distributed.print0(f"step {number:2}  loss {float(value):.4f}")

    whole = distributed.safe_replicate_for_io(weights)  # every rank calls, and one writes
    if distributed.is_master():
        np.savez(path, job=json.dumps(distributed.get_distributed_info_dict()), **whole)
        print(f"saved {path}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
