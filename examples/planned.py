"""Train a network that has no sharding in it, under a plan for whatever devices are there.

    meshwright run -n 2 --devices-per-process 2 examples/planned.py

The losses are those of one device. To see the plan for a machine that you do not have:

    meshwright plan examples/planned.py:program --target v5e:2x4
"""

import jax
import jax.numpy as jnp
import numpy as np

import meshwright as mw
from meshwright import distributed

BATCH, FEATURES, HIDDEN, STEPS = 256, 128, 1024, 5


def init(key):
    up, down = jax.random.split(key)
    return {
        "up": jax.random.normal(up, (FEATURES, HIDDEN)) * FEATURES**-0.5,
        "down": jax.random.normal(down, (HIDDEN, FEATURES)) * HIDDEN**-0.5,
    }


def batch(number):
    x = np.random.default_rng(number).normal(size=(BATCH, FEATURES)).astype(np.float32)
    return x, np.sin(x)


@jax.jit(donate_argnums=0)
def step(weights, x, y):
    def loss(weights):
        return jnp.mean((jnp.tanh(x @ weights["up"]) @ weights["down"] - y) ** 2)

    value, gradients = jax.value_and_grad(loss)(weights)
    return jax.tree.map(lambda w, g: w - g, weights, gradients), value


def program():
    return step, (jax.eval_shape(init, jax.random.key(0)), *batch(0))


def main():
    distributed.initialize()
    plan = mw.plan(step, time_limit=None)(*program()[1])  # every process finds the same plan
    distributed.print0(plan)
    fast_step, (for_weights, *for_batch) = plan.jit(step), plan.shardings()
    weights = jax.jit(init, out_shardings=for_weights)(jax.random.key(0))
    for number in range(STEPS):
        x, y = jax.device_put(list(batch(number)), for_batch)
        if number == 0:
            distributed.print0(mw.verify(fast_step, reference=step)(weights, x, y))
        weights, value = fast_step(weights, x, y)
        distributed.print0(f"step {number} loss {float(value):.6f}")


if __name__ == "__main__":
    main()
