"""An ordinary fully sharded training script for Llama-3-8B. It knows nothing of meshwright.

meshwright explain examples/train_llama.py --target v5e:8x8
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--length", type=int, default=4096)
parser.add_argument("--steps", type=int, default=1000)
flags = parser.parse_args()

VOCAB, DIM, FFN, HEADS, KV_HEADS, HEAD = 128256, 4096, 14336, 32, 8, 128

mesh = jax.make_mesh((jax.device_count(),), ("fsdp",), (AxisType.Auto,))
by_batch = NamedSharding(mesh, P("fsdp"))
optimizer = optax.adamw(3e-4)


def init(key):
    keys = iter(jax.random.split(key, 9))

    def weight(*shape):
        values = jax.random.normal(next(keys), shape) * DIM**-0.5
        spec = [None] * len(shape)
        spec[shape.index(DIM)] = "fsdp"
        return jax.device_put(values, NamedSharding(mesh, P(*spec)))

    n = flags.layers
    layers = {
        "wq": weight(n, DIM, HEADS, HEAD),
        "wk": weight(n, DIM, KV_HEADS, HEAD),
        "wv": weight(n, DIM, KV_HEADS, HEAD),
        "wo": weight(n, HEADS, HEAD, DIM),
        "gate": weight(n, DIM, FFN),
        "up": weight(n, DIM, FFN),
        "down": weight(n, FFN, DIM),
    }
    return {"embed": weight(VOCAB, DIM), "layers": layers, "unembed": weight(DIM, VOCAB)}


def batch_sharded(x):
    return jax.lax.with_sharding_constraint(x, by_batch)


def norm(x):
    variance = jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True)
    return (x * jax.lax.rsqrt(variance + 1e-5)).astype(x.dtype)


def rotate(x):
    angle = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** (-jnp.arange(0, HEAD, 2) / HEAD)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


@jax.checkpoint
def block(x, w):
    h = norm(x)
    q = batch_sharded(jnp.einsum("bsd,dhe->bshe", h, w["wq"]))
    k = batch_sharded(jnp.einsum("bsd,dke->bske", h, w["wk"]))
    v = batch_sharded(jnp.einsum("bsd,dke->bske", h, w["wv"]))
    mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    x = batch_sharded(x + jnp.einsum("bshe,hed->bsd", mixed, w["wo"]))
    h = norm(x)
    hidden = jax.nn.silu(batch_sharded(h @ w["gate"])) * batch_sharded(h @ w["up"])
    return batch_sharded(x + hidden @ w["down"]), None


def loss_fn(params, tokens):
    params = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)
    x = batch_sharded(params["embed"][tokens[:, :-1]])
    x, _ = jax.lax.scan(block, x, params["layers"])
    logits = batch_sharded(norm(x) @ params["unembed"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, opt_state, tokens):
    loss, grads = jax.value_and_grad(loss_fn)(params, tokens)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


params = init(jax.random.key(0))
opt_state = optimizer.init(params)
print(f"{sum(p.size for p in jax.tree.leaves(params)):,} parameters on {mesh.size} devices")

rng = np.random.default_rng(0)
for step in range(flags.steps):
    tokens = rng.integers(VOCAB, size=(mesh.size, flags.length + 1), dtype=np.int32)
    params, opt_state, loss = train_step(params, opt_state, jax.device_put(tokens, by_batch))
    print(f"step {step}: loss {loss:.3f}")
