"""Top-k sampling from a transformer, until every sequence has ended or the buffer is full."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

Hook = Callable[[str, Array], Array]
Layout = tuple[dict[str, int], Any]


class Config(NamedTuple):
    vocab: int
    dim: int
    ffn: int
    layers: int
    heads: int
    batch: int
    length: int
    dtype: str


SIZES = {
    "tiny": Config(160, 64, 96, 2, 8, 8, 12, "float32"),
    "full": Config(64000, 5120, 20480, 40, 32, 64, 512, "bfloat16"),
}
PAD, END = 0, 1
TOP_K, TEMPERATURE = 40, 0.8
DONATE = (0,)


def forward(params: Any, cache: Any, token: Array, t: Array, hook: Hook) -> tuple[Array, Any]:
    """The logits after position `t`. The cache is [layer, batch, time, head, head_dim], twice."""

    def layer(carry: Any, inputs: Any) -> tuple[Any, None]:
        (x, keys, values), (i, w) = carry, inputs
        q, k, v = jnp.einsum("bd,dnhe->nbhe", jax.nn.standardize(x), w["qkv"])
        keys = hook("cache", keys.at[i, :, t].set(k))
        values = hook("cache", values.at[i, :, t].set(v))
        scores = jnp.einsum("bhe,bthe->bht", q, keys[i]).astype(jnp.float32) * q.shape[-1] ** -0.5
        probs = jax.nn.softmax(scores, where=jnp.arange(scores.shape[-1]) <= t).astype(x.dtype)
        heads = hook("heads", jnp.einsum("bht,bthe->bhe", probs, values[i]))
        x = hook("residual", x + jnp.einsum("bhe,hed->bd", heads, w["out"]))
        x = hook("residual", x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"])
        return (x, keys, values), None

    x = hook("residual", params["embed"][token] + params["position"][t])
    (x, *cache), _ = lax.scan(layer, (x, *cache), (jnp.arange(len(cache[0])), params["layers"]))
    return hook("logits", jax.nn.standardize(x) @ params["embed"].T), tuple(cache)


def draw(key: Array, logits: Array) -> Array:
    best, tokens = lax.top_k(logits.astype(jnp.float32), TOP_K)
    choice = jax.random.categorical(key, best / TEMPERATURE)
    return jnp.take_along_axis(tokens, choice[:, None], 1)[:, 0]


def step(
    tokens: Array, params: Any, key: Array, *, hook: Hook = lambda _, x: x
) -> tuple[Array, Array]:
    """`tokens` is [batch, time]: prompts of any length, each followed by `PAD`."""
    batch, length = tokens.shape

    def unfinished(state: Any) -> Array:
        t, _, _, ended, _ = state
        return (t < length - 1) & ~ended.all()

    def advance(state: Any) -> Any:
        t, tokens, cache, ended, key = state
        key, subkey = jax.random.split(key)
        logits, cache = forward(params, cache, tokens[:, t], t, hook)
        drawn = jnp.where(ended, PAD, draw(subkey, logits))
        token = jnp.where(tokens[:, t + 1] == PAD, drawn, tokens[:, t + 1])
        return t + 1, tokens.at[:, t + 1].set(token), cache, ended | (token == END), key

    out = params["layers"]["out"]
    empty = hook("cache", jnp.zeros((len(out), batch, length, *out.shape[1:3]), out.dtype))
    start = 0, tokens, (empty, empty), jnp.zeros(batch, bool), key
    _, tokens, _, _, key = lax.while_loop(unfinished, advance, start)
    return tokens, key


def _init(c: Config) -> tuple[Any, ...]:
    keys = iter(jax.random.split(jax.random.key(0), 8))

    def normal(*shape: int) -> Array:
        return jax.random.normal(next(keys), shape, c.dtype) * c.dim**-0.5

    n, d, e = c.layers, c.dim, c.dim // c.heads
    layers = {
        "qkv": normal(n, d, 3, c.heads, e),
        "out": normal(n, c.heads, e, d),
        "up": normal(n, d, c.ffn),
        "down": normal(n, c.ffn, d),
    }
    params = {"embed": normal(c.vocab, d), "position": normal(c.length, d), "layers": layers}
    prompts = jax.random.randint(next(keys), (c.batch, c.length), END + 1, c.vocab)
    given = jnp.arange(c.length) <= jnp.arange(c.batch)[:, None] % 4
    return jnp.where(given, prompts, PAD), params, next(keys)


def abstract_args(size: str) -> tuple[Any, ...]:
    return jax.eval_shape(lambda: _init(SIZES[size]))


def concrete_args(size: str) -> tuple[Any, ...]:
    if size != "tiny":
        raise ValueError("only size 'tiny' can be allocated")
    return _init(SIZES[size])


def _replicas(count: int, n: int) -> Layout:
    """`count` copies of the model, each split over heads, hidden units and the vocabulary."""
    layers = {
        "qkv": P(None, None, None, "model"),
        "out": P(None, "model"),
        "up": P(None, None, "model"),
        "down": P(None, "model"),
    }
    params = {"embed": P("model"), "position": P(), "layers": layers}
    data = math.gcd(count, n)
    return {"data": data, "model": n // data}, (P("data"), params, P())


LAYOUTS: dict[str, Callable[[str, int], Layout]] = {
    "tensor_parallel": lambda size, n: _replicas(1, n),
    "two_replicas": lambda size, n: _replicas(2, n),
    "four_replicas": lambda size, n: _replicas(4, n),
}

# Layout name -> hook name -> the constraint that `hook` should apply.
ACTIVATIONS: dict[str, dict[str, P]] = {
    layout: {
        "residual": P("data"),
        "heads": P("data", "model"),
        "cache": P(None, "data", None, "model"),
        "logits": P("data", "model"),
    }
    for layout in LAYOUTS
}
