import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshwright as mw
from tests.programs import GRID, array, explain, is_marked, on, warnings_of

STEPS = [
    lambda x, y: x,
    lambda x, y: x + 1,
    lambda x, y: x.T,
    lambda x, y: x.reshape(-1),
    lambda x, y: x.astype(jnp.bfloat16),
    lambda x, y: x.astype(jnp.int32),
    lambda x, y: x.at[1].set(0),
    lambda x, y: x[:8],
    lambda x, y: x * y.sum().astype(x.dtype),
    lambda x, y: jnp.zeros_like(x),
    lambda x, y: x * np.arange(x.size, dtype=np.float32).reshape(x.shape),
    lambda x, y: jax.lax.fori_loop(0, 3, lambda i, c: c.at[i].add(1), x),
]
LAYOUTS = [on(*spec, mesh=GRID) for spec in [(), ("a",), (None, "b"), ("a", "b"), ("b", "a")]]


def pointers(x):
    return {shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards}


@pytest.mark.parametrize("seed", range(60))
def test_outputs_agree_with_real_buffer_pointers(seed):
    rng = random.Random(seed)
    sharded = seed % 2
    args = {}
    for name in "abcd"[: rng.randint(1, 4)]:
        made = jnp.ones(rng.choice([(16, 16), (16, 16), (32, 8)]), rng.choice(["float32", "int32"]))
        args[name] = jnp.copy(jax.device_put(made, rng.choice(LAYOUTS))) if sharded else made
    plan = [
        (rng.choice(STEPS), rng.choice(list(args)), rng.choice(list(args)), rng.choice(LAYOUTS))
        for _ in range(rng.randint(1, 4))
    ]
    moved = sharded and rng.random() < 0.5

    def fn(a=None, b=None, c=None, d=None):
        given = {"a": a, "b": b, "c": c, "d": d}
        results = [(step(given[x], given[y]), layout) for step, x, y, layout in plan]
        constrain = jax.lax.with_sharding_constraint
        return [constrain(r, layout) if moved and r.ndim == 2 else r for r, layout in results]

    donated = [n for n in range(len(args)) if rng.random() < 0.7]
    jitted = jax.jit(fn, donate_argnums=donated, keep_unused=rng.random() < 0.2)
    report = mw.explain(jitted)(*args.values())
    assert not any(x.is_deleted() for x in args.values())

    before = {name: pointers(x) for name, x in args.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = jax.block_until_ready(jitted(*args.values()))
    reused = [next((n for n in args if before[n] & pointers(r)), None) for r in results]
    assert [output.argument for output in report.outputs] == reused
    assert [output.buffer for output in report.outputs] == [
        "donated" if name else "new" for name in reused
    ]
    lost = {"abcd"[n] for n in donated} - set(reused)
    assert {donation.path for donation in report.unused_donations} == lost
    assert [o.bytes for o in report.outputs] == [r.addressable_data(0).nbytes for r in results]


def test_the_answer_for_a_lookup_in_a_concatenation():
    def fn(a, b, indices):
        return jnp.concatenate([a, b])[indices]

    report = explain(fn, array(64, 32), array(32, 32), array(96, dtype="int32"))
    line = fn.__code__.co_firstlineno + 1
    assert report.answer == (
        "The result is a new buffer (12.0 KiB), not a view of any argument. The concatenation on "
        f"line {line} is never stored: it is fused into what reads it."
    )
    assert report.memory.temporary_bytes == 0
    (only,) = report.lines
    assert (only.status, only.stored) == ("stored", ("gather",))
    assert "concatenate" in only.fused


def test_each_line_is_stored_fused_or_removed():
    def fn(x, w):
        _unused = jnp.cos(x)
        scaled = x * 2
        ordered = jnp.sort(jnp.tanh(scaled))
        return ordered @ w

    report = explain(fn, array(256, 256), array(256, 256))
    assert [line.status for line in report.lines] == ["removed", "fused", "stored", "stored"]
    assert [line.bytes for line in report.lines] == [0, 0, 256 * 256 * 4, 256 * 256 * 4]


def test_paths_follow_pytrees_keywords_and_static_arguments():
    def fn(state, scale, *, shift):
        return {"state": {"w": state["w"] * scale + shift}}

    jitted = jax.jit(fn, static_argnums=1, donate_argnames="state")
    (output,) = mw.explain(jitted)({"w": array(8)}, 2, shift=array(8)).outputs
    assert (output.path, output.argument) == ("result['state']['w']", "state['w']")


def narrows(x):
    half = x.astype(jnp.bfloat16)  # cause
    return half + 1


def shrinks(x):
    return x[:100]  # cause


def moves(x):
    return jax.lax.with_sharding_constraint(x + 1, on())  # cause


def ignores(x):  # cause
    return jnp.ones((512, 512))


@pytest.mark.parametrize(
    ("fn", "at", "reason", "severity"),
    [
        (narrows, None, "dtype", "warning"),
        (shrinks, None, "no-match", "note"),
        (moves, on("d"), "resharded", "warning"),
        (ignores, None, "unread", "warning"),
    ],
)
def test_a_lost_donation_says_why_and_where(fn, at, reason, severity):
    report = explain(fn, array(512, 512, at=at), donate=0)
    (lost,) = report.unused_donations
    assert (lost.path, lost.reason) == ("x", reason)
    (finding,) = (f for f in report.findings if f.code == "lost-donation")
    assert finding.severity == severity
    assert is_marked(finding.source)


def test_the_fix_for_an_unread_donation_works():
    assert not explain(ignores, array(512, 512), donate=0, keep_unused=True).unused_donations


def test_debug_nans_is_named_as_the_cause():
    with jax.debug_nans(True):
        report = explain(lambda x: x + 1, array(512, 512), donate=0)
    assert [lost.reason for lost in report.unused_donations] == ["debug-nans"]
    assert report.outputs[0].buffer == "new"


def test_an_inner_donation_is_reported_at_its_call():
    inner = jax.jit(lambda x: x + 1, donate_argnums=0)

    def fn(x):
        return inner(x)  # cause

    (finding,) = warnings_of(explain(fn, array(512, 512)))
    assert finding.code == "lost-donation"
    assert is_marked(finding.source)
    assert not warnings_of(explain(fn, array(512, 512), donate=0))


def test_a_large_closed_over_array_is_reported_once():
    table = np.arange(2**23, dtype=np.float32)

    def fn(x):
        y = x * table  # cause
        return y + table

    report = explain(fn, array(2**23))
    assert [constant.bytes for constant in report.constants] == [table.nbytes]
    (finding,) = warnings_of(report)
    assert finding.code == "large-constant"
    assert is_marked(finding.source)


def test_effects_and_mutable_arrays_do_not_shift_the_paths():
    counter = jax.new_ref(jnp.zeros(4))

    def fn(unread, x):
        jax.debug.print("{}", x[0], ordered=True)
        counter[...] += 1
        return x + 1

    (output,) = explain(fn, array(3), array(64), donate=1).outputs
    assert output.argument == "x"
    assert counter[...].sum() == 0


def test_a_function_with_nothing_in_it():
    report = mw.explain(lambda: None)()
    assert (report.outputs, report.findings) == ((), ())
    assert "returns no array" in str(report)
