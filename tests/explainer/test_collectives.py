import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from tests.programs import GRID, RING, array, explain, is_marked, on, warnings_of

ROWS, COLUMNS = array(512, 512, at=on("d")), array(512, 512, at=on(None, "d"))


def cumulative(x):
    y = x * 2
    z = jnp.cumsum(y, 0)  # cause
    return z + 1


def top(x):
    y = jnp.exp(x)
    values, _ = lax.top_k(y, 4)  # cause
    return values + 1


def factorise(x):
    y = x * 2
    z = jnp.linalg.cholesky(y)  # cause
    return z * 2


def flatten(x):
    y = x * 2
    z = y.reshape(-1)  # cause
    return z * 3


def scan_along_shards(x):
    def step(total, row):
        return jnp.tanh(total + row), None

    return lax.scan(step, jnp.zeros(512), x)[0]  # cause


def disagree(x):
    y = jnp.sin(x)
    flipped = y.T
    z = y + flipped  # cause
    return z * 2


def constrain(x):
    y = jnp.sin(x)
    z = lax.with_sharding_constraint(y, on())  # cause
    return z * 2


def pin(x, *spec):
    return lax.with_sharding_constraint(x, on(*spec))


def constrain_by_helper(x):
    y = pin(jnp.sin(x), "d")
    z = pin(y * 2, None, "d")  # cause
    return z + 1


def roll(x):
    y = x * 2
    z = jnp.roll(y, 1, 0)  # cause
    return z * 3


def join(x):
    y = x * 2
    z = jnp.concatenate([y, x])  # cause
    return z * 3


def enter_shard_map(x):
    def local(block):
        return block + 1

    mapped = jax.shard_map(local, mesh=RING, in_specs=P(None, "d"), out_specs=P(None, "d"))
    y = x * 2
    return mapped(y)  # cause


def difference(x):
    y = x * 2
    z = y[1:] - y[:-1]  # cause
    return z + 1


def total(x):
    y = jnp.tanh(x)
    z = y.sum(0)  # cause
    return z * 2


@pytest.mark.parametrize(
    ("fn", "x", "warns"),
    [
        (cumulative, ROWS, True),
        (top, COLUMNS, True),
        (factorise, ROWS, True),
        (flatten, COLUMNS, True),
        (scan_along_shards, ROWS, True),
        (difference, ROWS, True),
        (disagree, ROWS, False),
        (constrain, ROWS, False),
        (constrain_by_helper, ROWS, False),
        (roll, ROWS, False),
        (join, ROWS, False),
        (enter_shard_map, ROWS, False),
        (total, ROWS, False),
    ],
)
def test_a_collective_is_blamed_on_what_needs_it(fn, x, warns):
    report = explain(fn, x)
    assert report.collectives
    assert all(is_marked(event.source) for event in (*report.collectives, *warnings_of(report)))
    assert bool(warnings_of(report)) == warns


def test_out_shardings_are_blamed_on_the_return():
    def fn(x):
        y = x.reshape(8, -1) * 2
        return [y]  # cause

    report = explain(fn, ROWS, out_shardings=on())
    assert is_marked(report.collectives[0].source)
    assert not warnings_of(report)


@pytest.mark.parametrize("axes", [("a",), ("b",), ("a", "b")])
@pytest.mark.parametrize("abstract", [False, True])
def test_written_collectives_have_their_own_axes_and_bytes(axes, abstract):
    mesh = AbstractMesh((4, 2), ("a", "b"), (AxisType.Auto,) * 2) if abstract else GRID
    n, block = (4 if "a" in axes else 1) * (2 if "b" in axes else 1), 64 * 64 * 4

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P("a", "b"), out_specs=P("a", "b"))
    def fn(x):
        x = x * lax.psum(x, axes)
        x = lax.all_gather(x, axes, tiled=True)
        x = lax.psum_scatter(jnp.tanh(x), axes, tiled=True)
        x = lax.all_to_all(x, axes, 0, 0, tiled=True)
        return lax.ppermute(x, axes, [(i, (i + 1) % n) for i in range(n)])

    found = explain(fn, array(256, 128, at=on("a", "b", mesh=mesh))).collectives
    assert [(c.kind, c.result_bytes, c.wire_bytes) for c in found] == [
        ("all-reduce", block, 2 * block * (n - 1) // n),
        ("all-gather", block * n, block * (n - 1)),
        ("reduce-scatter", block, block * (n - 1)),
        ("all-to-all", block, block * (n - 1) // n),
        ("collective-permute", block, block),
    ]
    assert {(c.axes, c.group_size, c.count) for c in found} == {(axes, n, 1)}
    assert [c.source.line - found[0].source.line for c in found] == [0, 1, 2, 3, 4]


def test_axes_are_named_on_a_mesh_whose_devices_are_shuffled():
    mesh = jax.sharding.Mesh(
        GRID.devices.ravel()[[5, 0, 3, 6, 1, 4, 7, 2]].reshape(2, 4), ("x", "y")
    )
    (found,) = explain(lambda x: x.sum(1), array(8, 8, at=on("x", "y", mesh=mesh))).collectives
    assert (found.axes, found.group_size) == (("y",), 4)


def fully_sharded_step(params, x):
    @jax.checkpoint
    def layer(x, w):
        hidden = lax.with_sharding_constraint(x @ w["up"], on("d"))
        return lax.with_sharding_constraint(jnp.tanh(hidden) @ w["down"], on("d")), None

    grads = jax.grad(lambda params: jnp.mean(lax.scan(layer, x, params)[0] ** 2))(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)


FULLY_SHARDED_ARGS = (
    {"up": array(3, 256, 512, at=on(None, "d")), "down": array(3, 512, 256, at=on(None, "d"))},
    array(8192, 256, at=on("d")),
)


def test_a_fully_sharded_step_names_passes_and_parameters_and_is_healthy():
    report = explain(fully_sharded_step, *FULLY_SHARDED_ARGS, donate=0)
    gathers = {(*c.parameters, c.phase, c.count) for c in report.collectives if "gather" in c.kind}
    assert gathers == {
        ("params['up']", "forward", 3),
        ("params['down']", "forward", 3),
        ("params['up']", "recompute", 3),
        ("params['down']", "backward", 3),
    }
    reduced = [c for c in report.collectives if "reduce" in c.kind]
    assert {c.phase for c in reduced} == {"backward"}
    assert {path for c in reduced for path in c.parameters} == {"params['up']", "params['down']"}
    assert not warnings_of(report)
    # Forward two products, recompute one, backward four, in each of three layers.
    assert report.flops == 3 * 7 * 2 * 8192 * 256 * 512 // 8


def test_only_a_reduction_that_could_wait_is_a_fault_in_a_loop():
    def accumulate(xs):
        return lax.scan(lambda t, x: (t + x.T @ x, None), jnp.zeros((64, 64)), xs)[0]

    def feed_back(xs):
        return lax.scan(lambda t, x: (t + x.T @ (x @ t), None), jnp.eye(64), xs)[0]

    xs = array(5, 256, 64, at=on(None, "d"))
    assert [f.code for f in warnings_of(explain(accumulate, xs))] == ["collective-in-loop"]
    assert not warnings_of(explain(feed_back, xs))


def test_a_collective_under_a_condition_has_no_count():
    def fn(x):
        return lax.cond(x[0, 0] > 0, lambda: x / x.sum(), lambda: x)  # cause

    counts = [c.count for c in explain(fn, COLUMNS).collectives if is_marked(c.source)]
    assert None in counts


def test_a_full_rematerialization_is_named():
    def fn(cube):
        return lax.with_sharding_constraint(jnp.exp(cube), on(None, ("a", "b"), mesh=GRID)) * 3

    report = explain(fn, array(32, 32, 32, at=on("b", None, "a", mesh=GRID)))
    assert [finding.code for finding in warnings_of(report)] == ["full-rematerialization"]
