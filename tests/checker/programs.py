"""Seeded programs over every family of rules, with random shardings, as source text."""

import itertools
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

HEADER = """\
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
NHWC = ("NHWC", "HWIO", "NHWC")
"""

#: Each expression comes after its arguments' shapes. `i` marks integers.
FAMILIES = {
    "elementwise": [
        "8,16 8,16: a + b",
        "8,16 16: a * b",
        "8,1 1,16: jnp.maximum(a, b)",
        "8,8 8,8 8,8: jnp.where(a > 0, b, c)",
        "8,8 8,8: lax.select(a > 0, a, b)",
        "8,16: jnp.tanh(a).astype(jnp.bfloat16)",
        "8,8: a - a.T",
        "8,8 8,8: jnp.clip(a, b, 1.0)",
    ],
    "reduction": [
        "8,16,4: a.sum(1)",
        "8,16: jnp.max(a, axis=0, keepdims=True)",
        "8,16: jnp.argmax(a, 1)",
        "8,16: jax.nn.softmax(a)",
        "8,16: jnp.var(a, axis=0)",
    ],
    "product": [
        "8,16 16,4: a @ b",
        "4,8,16 4,16,8: jnp.matmul(a, b)",
        "8,4,16 4,16,8: jnp.einsum('bhe,hed->bd', a, b)",
        "8,16 8,16: jnp.einsum('ij,ij->i', a, b)",
        "8 16: jnp.outer(a, b)",
        "8,16 16,8 8,4: a @ b @ c",
        "8,16 4,16: lax.dot_general(a, b, (((1,), (1,)), ((), ())))",
    ],
    "shape": [
        "8,16: a.reshape(-1)",
        "8,16: a.reshape(8, 2, 8)",
        "8,16: jnp.reshape(a, (16, 8))",
        "4,8,4: a.reshape(32, 4)",
        "8,1,16: jnp.squeeze(a, 1)",
        "4,8,16: jnp.transpose(a, (2, 0, 1))",
        "8,16: jnp.broadcast_to(a, (4, 8, 16))",
        "8,16: jnp.tile(a, (1, 2))",
        "8,16: jnp.repeat(a, 2, axis=0)",
        "8,16: lax.bitcast_convert_type(a, jnp.int16)",
    ],
    "slice": [
        "8,16: a[1:]",
        "8,16: a[:, ::2]",
        "8,16: a[3]",
        "8,16: jnp.pad(a, ((1, 1), (0, 0)))",
        "8,16 8,16: jnp.concatenate([a, b], 1)",
        "8,16 8,16: jnp.stack([a, b])",
        "8,16: jnp.split(a, [3], axis=1)[0]",
        "8,16: jnp.flip(a, 0)",
        "8,16: jnp.roll(a, 1, axis=1)",
        "8,16: jnp.diff(a, axis=0)",
    ],
    "indexing": [
        "16,8 i8: a[b]",
        "16,8 i8,4: jnp.take(a, b, axis=0)",
        "8,16 i8,4: jnp.take_along_axis(a, b, 1)",
        "8,16 i: lax.dynamic_slice_in_dim(a, b, 2)",
        "8,16 8,4 i: lax.dynamic_update_slice(a, b, (0, c))",
        "16,8 i8 8,8: a.at[b].add(c)",
        "16,8 i8 8,8: a.at[b].set(c)",
        "8,16 i8: jax.ops.segment_sum(a, b, 4)",
        "i8,4: jax.nn.one_hot(a, 16)",
    ],
    "convolution": [
        "8,8,8,4 3,3,4,8: lax.conv_general_dilated(a, b, (1, 1), 'SAME', dimension_numbers=NHWC)",
        "8,8,8,4 2,2,4,4: lax.conv_general_dilated(a, b, (2, 2), 'VALID', dimension_numbers=NHWC)",
        "4,4,16 8,4,3: lax.conv(a, b, (1,), 'VALID')",
        "4,8,16 8,1,3: lax.conv_general_dilated(a, b, (1,), 'SAME', feature_group_count=8)",
    ],
    "window": [
        "8,16: lax.reduce_window(a, 0.0, lax.add, (1, 3), (1, 1), 'VALID')",
        "8,16: lax.reduce_window(a, -jnp.inf, lax.max, (2, 2), (2, 2), 'VALID')",
    ],
    "sort": [
        "8,16: jnp.sort(a)",
        "8,16: jnp.argsort(a, axis=0)",
        "8,16 8,16: lax.sort((a, b))[1]",
        "8,16: lax.top_k(a, 4)[0]",
    ],
    "cumulative": ["8,16: jnp.cumsum(a, 0)", "4,8,8: lax.cummax(a, 2)"],
    "fft": ["8,16: jnp.fft.fft(a).real", "4,8,8: jnp.fft.fft2(a).imag"],
    "linalg": [
        "8,4,4: jnp.linalg.cholesky(a)",
        "8,8,4: jnp.linalg.qr(a)[0]",
        "8,4,4: jnp.linalg.eigh(a)[0]",
        "8,4,4 8,4,8: lax.linalg.triangular_solve(a, b, left_side=True)",
    ],
    "random": [
        "8,16: a + jax.random.normal(jax.random.key(0), a.shape)",
        "8,16: jax.random.bernoulli(jax.random.key(0), a)",
        "8,16: jax.random.categorical(jax.random.key(0), a)",
    ],
    "control": [
        "8,16 4,8,16: lax.scan(lambda s, x: (s + x, None), a, b)[0]",
        "8,16 8,16: lax.fori_loop(0, 3, lambda i, s: s * b, a)",
        "8,16 8,16: lax.while_loop(lambda s: s.sum() < 0, lambda s: s + b, a)",
        "8,16 8,16: lax.cond(a.sum() > 0, lambda: a, lambda: b)",
        "8,16: lax.map(jnp.tanh, a)",
        "8,16 8,16: jax.vmap(jnp.dot)(a, b)",
        "8,16 16,4: jax.checkpoint(lambda u, v: u @ v)(a, b)",
        "8,16 8,16: jax.jit(lambda u, v: jax.nn.relu(u) * v)(a, b)",
    ],
    "manual": [
        "8,16: jax.shard_map(jnp.sin, in_specs=P('x', 'y'), out_specs=P('x', 'y'))(a)",
        "8,16: jax.shard_map(lambda u: lax.psum(u, 'y'), in_specs=P('y'), out_specs=P())(a)",
        "8,16: jax.shard_map(jnp.cos, out_specs=P('x'), in_specs=P('x'), axis_names={'x'})(a)",
    ],
}
NOT_DIFFERENTIABLE = (
    "argmax",
    "argsort",
    "bitcast",
    "one_hot",
    "bernoulli",
    "categorical",
    "while",
)

SEQUELS = ["t", "t", "t * 2", "t.reshape(-1)", "jnp.cumsum(t, t.ndim - 1)", "t[1:]", "t.T"]

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
MESHES = [
    AbstractMesh((2, 4), ("x", "y"), (EXPLICIT, EXPLICIT)),
    AbstractMesh((2, 4), ("x", "y"), (EXPLICIT, EXPLICIT)),
    AbstractMesh((2, 2, 1), ("x", "y", "z"), (EXPLICIT,) * 3),
    AbstractMesh((2, 4), ("x", "y"), (EXPLICIT, AUTO)),
]


@dataclass
class Program:
    expression: str
    text: str
    mesh: AbstractMesh
    args: list


def argument(rng, mesh, shape_text):
    shape = tuple(int(size) for size in shape_text.lstrip("i").split(",") if size)
    dims, left = [[] for _ in shape], list(shape)
    for axis in rng.sample(mesh.axis_names, len(mesh.axis_names)):
        fitting = [
            d for d, size in enumerate(left) if size % mesh.shape[axis] == 0 and shape[d] > 1
        ]
        if fitting and rng.random() < 0.5:
            dim = rng.choice(fitting)
            dims[dim].append(axis)
            left[dim] //= mesh.shape[axis]
    sharding = NamedSharding(mesh, PartitionSpec(*(tuple(axes) or None for axes in dims)))
    dtype = jnp.int32 if shape_text.startswith("i") else jnp.float32
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def programs(family, count, seed=0, *, alone=False):
    """With `alone`, each is one expression on Explicit axes. Otherwise more may follow it."""
    rng = random.Random(f"{family} {seed}")
    for entry in itertools.islice(itertools.cycle(FAMILIES[family]), count):
        shapes, expression = entry.split(": ", 1)
        mesh = MESHES[0] if alone else rng.choice(MESHES)
        args = [argument(rng, mesh, shape) for shape in shapes.split()]
        names = ", ".join("abc"[: len(args)])
        sequel = "t" if alone else rng.choice(SEQUELS)
        text = f"def f({names}):\n    t = {expression}\n    return {sequel}\n"
        if not alone and rng.random() < 0.1 and not any(w in entry for w in NOT_DIFFERENTIABLE):
            text += "g = f\nf = jax.grad(lambda *args: g(*args).sum())\n"
        yield Program(expression, HEADER + text, mesh, args)
