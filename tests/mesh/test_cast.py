import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import meshwright as mw

Auto, Explicit, Manual = mw.AxisType.Auto, mw.AxisType.Explicit, mw.AxisType.Manual
DATA = np.arange(64.0, dtype=np.float32).reshape(8, 8)


def mesh(types=Explicit):
    return mw.make_mesh((4, 2), ("x", "y"), types)


def on(types, *spec):
    return NamedSharding(mesh(types), P(*spec))


def pointers(x):
    return [(shard.device, shard.data.unsafe_buffer_pointer()) for shard in x.addressable_shards]


def through_auto(x):
    with mw.use_mesh(mesh(Auto)):
        y = jnp.sin(mw.mesh_cast(x))
    return mw.mesh_cast(y, NamedSharding(mesh(), jax.typeof(x).sharding.spec))


def test_an_eager_cast_keeps_the_very_buffers():
    x = jax.device_put(DATA, on(Explicit, "x", "y"))
    with mw.use_mesh(mesh(Auto)):
        loose = mw.mesh_cast(x)
    with mw.use_mesh(mesh()):
        back = mw.mesh_cast(loose)
    assert jax.typeof(loose).sharding.spec == P(None, None)
    assert jax.typeof(back) == jax.typeof(x)
    assert pointers(x) == pointers(loose) == pointers(back)


def test_an_eager_cast_is_allowed_exactly_when_no_shard_changes_device():
    specs = [P(), P("x"), P("y"), P("x", "y"), P("y", "x"), P(("x", "y")), P(("y", "x"))]
    for have, want in itertools.product(specs, specs):
        x, target = jax.device_put(DATA, on(Auto, *have)), on(Explicit, *want)
        if x.sharding.devices_indices_map(x.shape) == target.devices_indices_map(x.shape):
            assert mw.mesh_cast(x, target).sharding.is_equivalent_to(target, 2)
        else:
            with pytest.raises(mw.MeshwrightError, match=r"would move data(.|\n)*reshard"):
                mw.mesh_cast(x, target)


def test_a_cast_to_the_same_sharding_does_nothing():
    x = jax.device_put(DATA, on(Explicit, "x"))
    assert mw.mesh_cast(x, x.sharding) is x
    assert not jax.make_jaxpr(lambda x: mw.mesh_cast(x, on(Explicit, "x")))(x).eqns


def test_it_maps_over_pytrees_and_leaves_meshless_values_alone():
    x = jax.device_put(DATA, on(Explicit, "x"))
    tree = {"a": [x, x], "b": (x, DATA, 3.0, None)}
    cast = mw.mesh_cast(tree, {"a": on((Explicit, Auto), "x"), "b": mesh(Auto)})
    assert [leaf.sharding.mesh for leaf in cast["a"]] == [mesh((Explicit, Auto))] * 2
    assert cast["b"][0].sharding.mesh == mesh(Auto)
    assert cast["b"][1] is DATA and cast["b"][2:] == (3.0, None)


def test_it_casts_abstract_arguments():
    x = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=on(Auto, "x"))
    assert mw.mesh_cast(x, mesh()).sharding == on(Explicit, "x")


def test_a_round_trip_under_jit_compiles_to_no_collective():
    x = jax.device_put(DATA, on(Explicit, "x", "y"))
    text = jax.jit(through_auto).lower(x).compile().as_text()
    assert not any(word in text for word in ("all-gather", "all-to-all", "collective-permute"))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (through_auto, np.sin(DATA)),
        (jax.grad(lambda x: through_auto(x).sum()), np.cos(DATA)),
        (jax.vmap(through_auto), np.sin(DATA)),
        (
            lambda x: jax.lax.scan(lambda c, _: (through_auto(c), None), x, length=2)[0],
            np.sin(np.sin(DATA)),
        ),
    ],
    ids=["plain", "grad", "vmap", "scan"],
)
def test_it_works_under_transformations(wrap, fn, expected):
    with mw.use_mesh(mesh()):
        x = jax.device_put(DATA, P("x", "y"))
        y = wrap(fn)(x)
    assert jax.typeof(y) == jax.typeof(x)
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("have", "target"),
    [
        (P("x"), lambda: on(Explicit, None, "x")),
        (P("x"), lambda: on(Explicit)),
        (P("x"), lambda: on(Explicit, "x", "y")),
        (P("x"), lambda: on((Explicit, Auto), None, "x")),
        (P("x"), lambda: on(Auto, None, "x")),
        (P(("x", "y")), lambda: mesh((Auto, Explicit))),
        (P("x"), lambda: mw.make_mesh((2, 4), ("x", "y"))),
        (P("x"), lambda: mw.make_mesh((4, 2), ("a", "b"))),
        (P("x"), lambda: mesh(Manual)),
    ],
)
def test_anything_else_is_refused_with_a_pointer_to_reshard(wrap, have, target):
    x = jax.device_put(DATA, on(Explicit, *have))
    with pytest.raises(mw.MeshwrightError, match=r"`x\['w'\]`(.|\n)*reshard"):
        wrap(lambda x: mw.mesh_cast({"w": x}, target()))(x)


def test_bad_targets_are_refused():
    x = jax.device_put(DATA, on(Explicit, "x"))
    reordered = mw.make_mesh((4, 2), ("x", "y"), devices=jax.devices()[::-1])
    for value, target, complaint in [
        (x, None, "no current mesh"),
        (x, "x", "a str is no target"),
        (x, reordered, "another order"),
        (x, on(Auto, None, None, "x"), "too long"),
        (DATA, on(Auto, "x"), "on no mesh"),
        ([x, x], [mesh()], "structure"),
    ]:
        with pytest.raises(mw.MeshwrightError, match=complaint):
            mw.mesh_cast(value, target)
