"""Small helpers for writing programs to explain."""

import linecache

import jax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import meshwright as mw
from meshwright._jax.extras import cuda_plugin, has_libtpu

needs_tpu = pytest.mark.skipif(not has_libtpu(), reason="needs the tpu extra")
needs_gpu = pytest.mark.skipif(not cuda_plugin(), reason="needs the gpu extra")

RING = jax.make_mesh((8,), ("d",), (AxisType.Auto,))
GRID = jax.make_mesh((4, 2), ("a", "b"), (AxisType.Auto,) * 2)
INDEX = jax.ShapeDtypeStruct((), "int32")


def on(*spec, mesh=RING):
    return NamedSharding(mesh, PartitionSpec(*spec))


def array(*shape, at=None, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=at)


def explain(fn, *args, target=None, donate=(), **options):
    return mw.explain(jax.jit(fn, donate_argnums=donate, **options), target=target)(*args)


def is_marked(source, mark="cause"):
    """Whether a line ends in the comment `# cause`."""
    return linecache.getline(source.file, source.line).rstrip().endswith(f"# {mark}")


def warnings_of(report):
    return [finding for finding in report.findings if finding.severity != "note"]
