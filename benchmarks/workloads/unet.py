"""Training step of a U-Net that labels each pixel of a few large images."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec as P

Hook = Callable[[str, Array], Array]
Layout = tuple[dict[str, int], Any]


class Config(NamedTuple):
    batch: int
    side: int
    widths: tuple[int, ...]
    classes: int
    dtype: str


SIZES = {
    "tiny": Config(2, 64, (8, 16, 24), 5, "float32"),
    "full": Config(4, 2048, (128, 256, 512, 1024), 19, "bfloat16"),
}
GROUPS = 4
OPTIMIZER = optax.sgd(0.1, momentum=0.9)
DONATE = (0, 1)


def conv(x: Array, kernel: Array, stride: int = 1) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout)


def group_norm(x: Array, scale: Array) -> Array:
    grouped = x.reshape(*x.shape[:3], GROUPS, -1).astype(jnp.float32)
    return jax.nn.standardize(grouped, (1, 2, 4)).reshape(x.shape).astype(x.dtype) * scale


def block(x: Array, w: dict[str, Array], hook: Hook) -> Array:
    x = jax.nn.silu(group_norm(hook("inner", conv(x, w["first"])), w["scale"]))
    return jax.nn.silu(hook("features", conv(x, w["second"])))


def pool(x: Array) -> Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def upsample(x: Array) -> Array:
    return x.repeat(2, axis=1).repeat(2, axis=2)


def unet(w: Any, images: Array, hook: Hook) -> Array:
    x, skips = hook("features", conv(images, w["stem"], stride=2)), []
    for level in w["down"]:
        skips.append(block(x, level, hook))
        x = hook("features", pool(skips[-1]))
    x = block(x, w["bottom"], hook)
    for level in w["up"]:
        x = block(hook("features", jnp.concatenate([upsample(x), skips.pop()], -1)), level, hook)
    return hook("features", upsample(x @ w["head"]))


def step(
    params: Any, opt_state: Any, images: Array, labels: Array, *, hook: Hook = lambda _, x: x
) -> tuple[Any, Any, Array]:
    def loss_fn(params: Any) -> Array:
        weights = jax.tree.map(lambda p: p.astype(images.dtype), params)
        logits = unet(weights, images, hook).astype(jnp.float32)
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1])).mean()

    loss, grads = jax.value_and_grad(loss_fn)(params)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def _init(c: Config) -> tuple[Any, ...]:
    keys = iter(jax.random.split(jax.random.key(0), 4 * len(c.widths) + 2))

    def normal(*shape: int) -> Array:
        return jax.random.normal(next(keys), shape) * math.prod(shape[:-1]) ** -0.5

    def level(before: int, width: int) -> dict[str, Array]:
        first, second = normal(3, 3, before, width), normal(3, 3, width, width)
        return {"first": first, "scale": jnp.ones(width), "second": second}

    *down, bottom = map(level, (c.widths[0], *c.widths), c.widths)
    rising = c.widths[::-1]
    params = {
        "stem": normal(5, 5, 3, c.widths[0]),
        "down": down,
        "bottom": bottom,
        "up": [level(below + width, width) for below, width in itertools.pairwise(rising)],
        "head": normal(c.widths[0], c.classes),
    }
    images = jax.random.normal(next(keys), (c.batch, c.side, c.side, 3), c.dtype)
    labels = jax.random.randint(next(keys), images.shape[:3], 0, c.classes)
    return params, OPTIMIZER.init(params), images, labels


def abstract_args(size: str) -> tuple[Any, ...]:
    return jax.eval_shape(lambda: _init(SIZES[size]))


def concrete_args(size: str) -> tuple[Any, ...]:
    if size != "tiny":
        raise ValueError("only size 'tiny' can be allocated")
    return _init(SIZES[size])


def _specs(size: str, pixels: P, channels: str | None = None) -> Any:
    rules = {
        "first": P(None, None, None, channels),
        "scale": P(channels),
        "second": P(None, None, channels),
    }
    state = jax.tree.map_with_path(
        lambda p, _: rules.get(getattr(p[-1], "key", ""), P()), abstract_args(size)[:2]
    )
    return *state, pixels, pixels


def _beside_batch(size: str, n: int, axis: str) -> dict[str, int]:
    """One image for each group of chips, which `axis` runs across."""
    data = math.gcd(SIZES[size].batch, n)
    return {"data": data, axis: n // data}


LAYOUTS: dict[str, Callable[[str, int], Layout]] = {
    "rows": lambda size, n: ({"rows": n}, _specs(size, P(None, "rows"))),
    "data_rows": lambda size, n: (_beside_batch(size, n, "rows"), _specs(size, P("data", "rows"))),
    "data_channels": lambda size, n: (
        _beside_batch(size, n, "channels"),
        _specs(size, P("data"), "channels"),
    ),
}

# Layout name -> hook name -> the constraint that `hook` should apply.
ACTIVATIONS: dict[str, dict[str, P]] = {
    "rows": dict.fromkeys(("features", "inner"), P(None, "rows")),
    "data_rows": dict.fromkeys(("features", "inner"), P("data", "rows")),
    "data_channels": {"features": P("data"), "inner": P("data", None, None, "channels")},
}
