"""One small step in several versions, each in a file of its own, and compiled only once."""

import functools
import runpy
import tempfile
from pathlib import Path

import meshwright as mw
from meshwright.planner.plan import Plan

SOURCE = """\
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec as P

mesh = jax.make_mesh((4, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
rows = NamedSharding(mesh, P("data"))


def step(state, x):
    h = x * 2
    loss = h.sum()
    w = state["w"] + h
    return {"w": w, "n": state["n"] + 1}, loss


def build():
    x = jax.ShapeDtypeStruct((512, 256), "float32", sharding=rows)
    n = jax.ShapeDtypeStruct((), "int32", sharding=NamedSharding(mesh, P()))
    return jax.jit(step, donate_argnums=0), ({"w": x, "n": n}, x)
"""
GATHER = "h = jax.lax.with_sharding_constraint(jnp.fft.fft(x, axis=0).real, rows)"
NARROW = 'w = (state["w"] + h).astype("bfloat16")'
VERSIONS = {
    "sound": SOURCE,
    "moved": SOURCE.replace("def step", "# A comment.\n\n\ndef step").replace(
        "    loss =", "    # Another.\n    loss ="
    ),
    "gathers": SOURCE.replace("h = x * 2", GATHER),
    "narrows": SOURCE.replace('w = state["w"] + h', NARROW),
    "undonated": SOURCE.replace(", donate_argnums=0", ""),
}
_FOLDER = tempfile.TemporaryDirectory(prefix="mes étapes ")


def file_of(version):
    file = Path(_FOLDER.name, version, "train.py")
    file.parent.mkdir(exist_ok=True)
    file.write_text(VERSIONS[version], encoding="utf-8")
    return file


@functools.cache
def built(version):
    return runpy.run_path(str(file_of(version)))["build"]()


@functools.cache
def report_of(version):
    step, args = built(version)
    return mw.explain(step)(*args)


@functools.cache
def estimate_of(version):
    step, args = built(version)
    return mw.estimate(step, target="v5e:2x4")(*args)


def plan_around(estimate):
    """A plan that has nothing but its estimate, which is all that the gates compare."""
    return Plan(
        function=estimate.function, target=estimate.target, mesh_shape=estimate.mesh, links={},
        memory_bytes=None, gap=0.0, arguments=(), results=(), candidates=(),
        findings=estimate.findings, estimate=estimate,
    )  # fmt: skip


def plan_of(version):
    return plan_around(estimate_of(version))


def flat(text):
    """A message without its line breaks."""
    return " ".join(str(text).split())
