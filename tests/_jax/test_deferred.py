"""The same code, run for real, is the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshwright._jax.deferred import deferring
from meshwright._jax.hollow import is_hollow
from meshwright.model.errors import AbstractRead
from tests.programs import RING, on

N = 1024
HOST = np.arange(N * N, dtype=np.float32).reshape(N, N)


def in_context():
    with jax.set_mesh(RING):
        return jnp.ones((N, N)) * 2


def donating():
    x = jax.device_put(HOST, on("d"))
    return jax.jit(lambda x: x + 1, donate_argnums=0)(x)


def from_pieces():
    pieces = [jax.device_put(jnp.ones((N, N)), device) for device in jax.devices()]
    return jax.make_array_from_single_device_arrays((8 * N, N), on("d"), pieces)


MAKERS = {
    "random": lambda: jax.random.normal(jax.random.key(0), (N, N)),
    "weak": lambda: jnp.full((N, N), 2.0),
    "from numpy": lambda: jnp.asarray(HOST),
    "converted": lambda: jnp.array(jnp.asarray(HOST), jnp.bfloat16),
    "placed": lambda: jax.device_put(jnp.ones((N, N)), on(None, "d")),
    "born sharded": lambda: jnp.zeros((N, N), device=on("d")),
    "like": lambda: jnp.zeros_like(jax.device_put(HOST, on("d"))),
    "propagated": lambda: jax.device_put(HOST, on("d")).T + 1,
    "reduced": lambda: jax.device_put(HOST, on("d")).max(),
    "indexed": lambda: jnp.asarray(HOST)[5],
    "unpacked": lambda: next(iter(jnp.asarray(HOST).reshape(2, -1))),
    "jitted": lambda: jax.jit(lambda: jnp.eye(N), out_shardings=on("d"))(),
    "differentiated": lambda: jax.grad(lambda x: (x**2).sum())(jnp.asarray(HOST)),
    "callback": lambda: jax.make_array_from_callback(HOST.shape, on("d"), HOST.__getitem__),
    "local data": lambda: jax.make_array_from_process_local_data(on("d"), HOST),
    "shard": lambda: jax.device_put(HOST, on("d")).addressable_shards[3].data,
    "keys": lambda: jax.random.key_data(jax.random.split(jax.random.key(0), N * N // 2)),
    "closure": lambda: (lambda t: jax.jit(lambda: t * 2)())(jnp.asarray(HOST)),
    "in context": in_context,
    "donating": donating,
    "from pieces": from_pieces,
}


@pytest.fixture(scope="module")
def real():
    return {name: make() for name, make in MAKERS.items()}


@pytest.fixture(scope="module")
def deferral(real):
    with deferring():
        yield


@pytest.mark.parametrize("name", MAKERS)
def test_a_hollow_array_has_the_real_type_layout_and_value(real, deferral, name):
    want, got = real[name], jax.block_until_ready(MAKERS[name]())
    assert is_hollow(got)
    assert (jax.typeof(got), got.committed) == (jax.typeof(want), want.committed)
    assert got.sharding.is_equivalent_to(want.sharding, want.ndim)
    assert got.devices() == want.devices()
    np.testing.assert_array_equal(jax.device_get(got), want)


def test_small_arrays_are_real(deferral):
    assert not is_hollow(jax.random.split(jax.random.key(0)))


def test_a_huge_array_can_be_printed_but_not_read(deferral):
    total = jnp.ones((2**20, 2**20)).sum()
    assert str(total) == "Array(shape=(), dtype=float32, not computed)"
    with pytest.raises(AbstractRead, match=r"reads the value of a f32\[\] array"):
        float(total)
