"""Small programs to plan, and ways to make a planner shard them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import meshwright as mw

#: Slow arithmetic and quick links, so that even a tiny program is worth splitting every way.
EAGER = mw.Chip("eager", "gpu", 1e6, None, 1e6, 1e7, 0, 8, 1e7)
EIGHT = mw.Target(EAGER, (8,))
GRID = {"a": 4, "b": 2}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def train(params, x):
    def loss(params):
        return jnp.mean((jnp.tanh(x @ params["up"]) @ params["down"]) ** 2)

    value, gradients = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients), value


def train_args(batch=32, width=16, hidden=64, make=normal):
    return {"up": make(width, hidden), "down": make(hidden, width)}, make(batch, width)


def run(plan, fn, *args):
    return plan.jit(fn)(*jax.device_put(args, plan.shardings()))


def sent(result):
    return sum(each.wire_bytes * (each.count or 1) for each in result.collectives)


def placed(plan, args):
    return jax.tree.map(
        lambda a, s: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s), args, plan.shardings()
    )


def sample(w, x):
    """What the saved sample plans: every kind of region, since a plan numbers what is in them."""
    x = lax.scan(jax.checkpoint(lambda h, w: (lax.tanh(lax.dot(h, w)), ())), x, w)[0]
    x = lax.while_loop(lambda s: s[0] < 2, jax.jit(lambda s: (s[0] + 1, s[1] + x)), (0, x))[1]
    return lax.cond(lax.reduce_max(x, (0, 1)) > 0, lax.sin, lax.cos, x)


SAMPLE_ARGS = normal(2, 32, 32) / 4, normal(256, 32)
