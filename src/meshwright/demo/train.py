"""A data-parallel training step with three faults that people really make. Can you see them?"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

MICROBATCHES, BATCH, WIDTH, HIDDEN, CLASSES, STEPS = 8, 512, 384, 1024, 512, 8192


def init(key: Array) -> Any:
    up, down = jax.random.split(key)
    params = {
        "up": jax.random.normal(up, (WIDTH, HIDDEN)) * WIDTH**-0.5,
        "down": jax.random.normal(down, (HIDDEN, CLASSES)) * HIDDEN**-0.5,
    }
    momentum = jax.tree.map(lambda p: jnp.zeros(p.shape, jnp.bfloat16), params)
    return params, momentum, jnp.zeros((STEPS, CLASSES))


def loss_fn(params: Any, x: Array, labels: Array) -> tuple[Array, Array]:
    log_probs = jax.nn.log_softmax(jax.nn.relu(x @ params["up"]) @ params["down"])
    by_class = -jnp.mean(log_probs * jax.nn.one_hot(labels, CLASSES), axis=0)
    return by_class.sum(), by_class


def train_step(params: Any, momentum: Any, history: Array, step: int, batch: Any) -> Any:
    def accumulate(total: Any, microbatch: Any) -> tuple[Any, None]:
        grads_and_losses = jax.grad(loss_fn, has_aux=True)(params, *microbatch)
        return jax.tree.map(jnp.add, total, grads_and_losses), None

    zeros = jax.tree.map(jnp.zeros_like, params), jnp.zeros(CLASSES)
    (grads, losses), _ = jax.lax.scan(accumulate, zeros, batch)
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, grads)
    params = jax.tree.map(lambda p, m: p - 0.01 * m, params, momentum)
    history = history.at[step].set(losses)
    return params, momentum, history, losses.sum() / MICROBATCHES


def main() -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    everywhere, by_rows = NamedSharding(mesh, P()), NamedSharding(mesh, P(None, "data"))
    state = jax.jit(init, out_shardings=everywhere)(jax.random.key(0))
    x = jax.device_put(jax.random.normal(jax.random.key(1), (MICROBATCHES, BATCH, WIDTH)), by_rows)
    labels = jax.device_put(jnp.argmax(x, -1), by_rows)
    update = jax.jit(train_step, donate_argnums=(0, 1))
    for step in range(10):
        *state, loss = update(*state, step, (x, labels))
        print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
