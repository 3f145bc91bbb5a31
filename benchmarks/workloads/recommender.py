"""Training step of a DLRM-style click model. "full" has 73 GiB of embedding tables.

The tables get a sparse update, which touches only the rows that were looked up.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec as P

Hook = Callable[[str, Array], Array]
Layout = tuple[dict[str, int], Any]


class Config(NamedTuple):
    rows: tuple[int, ...]
    bags: tuple[int, ...]
    dim: int
    bottom: tuple[int, ...]
    top: tuple[int, ...]
    batch: int


SIZES = {
    "tiny": Config((4096, 2048, 11), (3, 1, 2), 16, (24,), (32,), 64),
    "full": Config(
        rows=(100_000_000, 40_000_000, 12_000_000, 400_000, 7_120, 63),
        bags=(8, 1, 20, 3, 2, 1),
        dim=128,
        bottom=(512, 256),
        top=(1024, 1024, 512, 256),
        batch=65536,
    ),
}
DENSE_FEATURES, TABLE_RATE = 13, 0.5
#: Hand-written layouts keep a whole copy of any table with fewer rows than this.
SMALL_TABLE = 1000
OPTIMIZER = optax.adagrad(0.01)
DONATE = (0, 1, 2)


def mlp(x: Array, layers: list[dict[str, Array]]) -> Array:
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def interact(features: Array) -> Array:
    """The dot product of each pair of features, from [batch, feature, dim]."""
    first, second = jnp.triu_indices(features.shape[1], 1)
    return jnp.einsum("bfd,bgd->bfg", features, features)[:, first, second]


def step(
    tables: list[Array],
    params: Any,
    opt_state: Any,
    batch: dict[str, Any],
    *,
    hook: Hook = lambda _, x: x,
) -> tuple[list[Array], Any, Any, Array]:
    """`batch["ids"]` holds a [batch, bag] array for each table. The rows of a bag are summed."""

    def beside(table: Array, x: Array) -> Array:
        return hook("examples" if len(table) < SMALL_TABLE else "beside_table", x)

    def loss_fn(params: Any, bags: list[Array]) -> Array:
        dense = hook("examples", mlp(batch["dense"], params["bottom"]))
        pairs = interact(jnp.stack([dense, *bags], 1))
        logits = mlp(hook("examples", jnp.concatenate([dense, pairs], 1)), params["top"])
        return optax.sigmoid_binary_cross_entropy(logits[:, 0], batch["clicked"]).mean()

    lookups = list(zip(tables, batch["ids"], strict=True))
    bags = [hook("examples", beside(table, table[ids].sum(1))) for table, ids in lookups]
    loss, (grads, bag_grads) = jax.value_and_grad(loss_fn, (0, 1))(params, bags)
    tables = [
        table.at[ids].add(-TABLE_RATE * beside(table, hook("examples", grad))[:, None])
        for (table, ids), grad in zip(lookups, bag_grads, strict=True)
    ]
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return tables, optax.apply_updates(params, updates), opt_state, loss


def _init(c: Config) -> tuple[Any, ...]:
    keys = iter(jax.random.split(jax.random.key(0), 32))

    def layers(*widths: int) -> list[dict[str, Array]]:
        return [
            {"w": jax.random.normal(next(keys), (m, n)) * m**-0.5, "b": jnp.zeros(n)}
            for m, n in itertools.pairwise(widths)
        ]

    tables = [jax.random.normal(next(keys), (rows, c.dim)) * c.dim**-0.5 for rows in c.rows]
    pairs = len(tables) * (len(tables) + 1) // 2
    params = {
        "bottom": layers(DENSE_FEATURES, *c.bottom, c.dim),
        "top": layers(c.dim + pairs, *c.top, 1),
    }
    batch = {
        "dense": jax.random.normal(next(keys), (c.batch, DENSE_FEATURES)),
        "ids": [
            jax.random.randint(next(keys), (c.batch, bag), 0, rows)
            for rows, bag in zip(c.rows, c.bags, strict=True)
        ],
        "clicked": jax.random.bernoulli(next(keys), 0.3, (c.batch,)).astype(jnp.float32),
    }
    return tables, params, OPTIMIZER.init(params), batch


def abstract_args(size: str) -> tuple[Any, ...]:
    return jax.eval_shape(lambda: _init(SIZES[size]))


def concrete_args(size: str) -> tuple[Any, ...]:
    if size != "tiny":
        raise ValueError("only size 'tiny' can be allocated")
    return _init(SIZES[size])


def _specs(size: str, table: P) -> Any:
    """Every chip holds part of each large table, and so needs all of its ids."""
    small = [rows < SMALL_TABLE for rows in SIZES[size].rows]
    state = jax.tree.map(lambda _: P(), abstract_args(size)[1:3])
    ids = [P("data") if whole else P() for whole in small]
    batch = {"dense": P("data"), "ids": ids, "clicked": P("data")}
    return [P() if whole else table for whole in small], *state, batch


LAYOUTS: dict[str, Callable[[str, int], Layout]] = {
    "row_wise": lambda size, n: ({"data": n}, _specs(size, P("data"))),
    "column_wise": lambda size, n: ({"data": n}, _specs(size, P(None, "data"))),
}

# Layout name -> hook name -> the constraint that `hook` should apply.
ACTIVATIONS: dict[str, dict[str, P]] = {
    "row_wise": {"examples": P("data")},
    "column_wise": {"examples": P("data"), "beside_table": P(None, "data")},
}
