import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, get_abstract_mesh, get_mesh
from jax.sharding import PartitionSpec as P

import meshwright as mw

Auto, Explicit, Manual = mw.AxisType.Auto, mw.AxisType.Explicit, mw.AxisType.Manual


def mesh(types=Explicit):
    return mw.make_mesh((4, 2), ("x", "y"), types)


def test_it_does_nothing_until_entered():
    context = mw.use_mesh(mesh())
    assert get_abstract_mesh().empty
    with context as entered:
        assert entered == get_mesh() == mesh()
        assert jnp.zeros(8, out_sharding=P("x")).sharding == NamedSharding(mesh(), P("x"))
    assert get_abstract_mesh().empty and get_mesh().empty


def test_it_nests_even_with_itself_and_restores_on_error():
    outer, inner = mw.use_mesh(mesh()), mw.use_mesh(mw.make_mesh({"z": 2}))
    with outer:
        with pytest.raises(KeyError), inner, outer:
            raise KeyError
        assert get_mesh() == mesh()
    assert get_abstract_mesh().empty


def test_it_decorates_recursive_functions():
    @mw.use_mesh(mesh())
    def depth(n):
        """Its own words."""
        return [get_mesh(), *depth(n - 1)] if n else []

    assert depth(3) == [mesh()] * 3
    assert (depth.__name__, depth.__doc__) == ("depth", "Its own words.")
    assert get_mesh().empty


def test_threads_can_share_one_context_without_seeing_each_other():
    shared, seen = mw.use_mesh(mesh()), []
    inside, leave = threading.Event(), threading.Event()

    def worker():
        seen.append(get_mesh().empty)
        with shared:
            inside.set()
            leave.wait(10)
            seen.append(get_mesh())
        seen.append(get_mesh().empty)

    thread = threading.Thread(target=worker)
    with mw.use_mesh(mesh(Auto)):
        with shared:
            thread.start()
            assert inside.wait(10)
        assert get_mesh() == mesh(Auto)
    leave.set()
    thread.join(10)
    assert seen == [True, mesh(), True]


@pytest.mark.parametrize("types", [Auto, (Explicit, Auto)])
@pytest.mark.parametrize("abstract", [False, True])
def test_inside_jit_it_changes_the_types_of_axes(types, abstract):
    inner = mesh(types).abstract_mesh if abstract else mesh(types)

    @jax.jit
    def gram(x):
        with mw.use_mesh(inner):
            assert get_abstract_mesh().axis_types == inner.axis_types
            x = mw.mesh_cast(x)
            y = jnp.sin(x) @ jnp.ones((4, 4))
        return mw.mesh_cast(y, P("x", None))

    data = np.arange(32.0).reshape(8, 4)
    with mw.use_mesh(mesh()):
        y = gram(jax.device_put(data, P("x", "y")))
    assert y.sharding == NamedSharding(mesh(), P("x", None))
    np.testing.assert_allclose(y, np.sin(data) @ np.ones((4, 4)), atol=1e-5)


def test_a_decorated_function_has_devices_under_eager_grad():
    @mw.use_mesh(mesh())
    def total(scale):
        return (scale * jnp.ones(8, out_sharding=P("x"))).sum()

    value, _ = jax.jvp(total, (2.0,), (1.0,))
    assert value == 16


def test_a_trace_is_not_reused_under_another_mesh():
    traced = []

    @jax.jit
    def f(x):
        traced.append(get_abstract_mesh().axis_types)
        return x

    for types in (Explicit, Auto, Explicit):
        with mw.use_mesh(mesh(types)):
            f(np.ones(8))
    assert traced == [(Explicit, Explicit), (Auto, Auto)]


def test_a_function_on_an_abstract_mesh_lowers_with_no_devices():
    pod = mw.abstract_mesh({"x": 512}, axis_types=Explicit)
    x = jax.ShapeDtypeStruct((1024,), jnp.float32, sharding=NamedSharding(pod, P("x")))
    with mw.use_mesh(mesh()), mw.use_mesh(pod):
        traced = jax.jit(lambda x: jax.reshard(x, P())).trace(x)
        assert "num_partitions = 512" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_misuse_is_refused_and_changes_nothing():
    def enter(other):
        with mw.use_mesh(other):
            return 0

    with pytest.raises(mw.MeshwrightError, match="not a function"):
        mw.use_mesh(enter)
    with pytest.raises(mw.MeshwrightError, match="plain functions"):
        mw.use_mesh(mesh())(lambda: (yield))
    with mw.use_mesh(mesh()):
        with pytest.raises(mw.MeshwrightError, match="shard_map"):
            enter(mesh(Manual))
        with pytest.raises(mw.MeshwrightError, match="which axes are Manual"):
            jax.shard_map(lambda: enter(mesh()), in_specs=(), out_specs=P())()
        with pytest.raises(mw.MeshwrightError, match="another number of devices"):
            jax.jit(lambda: enter(mw.abstract_mesh({"x": 2})))()
        assert get_mesh() == mesh()
