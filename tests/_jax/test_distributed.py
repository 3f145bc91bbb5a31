"""The private pieces that one process can try. Start, end and gloo are in tests/distributed."""

import jax
import jax.numpy as jnp
import numpy as np

from meshwright._jax import distributed as private
from tests.distributed.service import on_threads


def test_the_store_tells_expected_outcomes_apart_from_failures():
    def play(store, rank):
        assert store.get("a/x") is None and store.get("a/x", 0.01) is None
        assert store.put("a/x", b"\0\xff") and not store.put("a/x", b"other")
        assert store.get("a/x") == store.get("a/x", 10) == b"\0\xff"
        assert store.folder("a") == {"x": b"\0\xff"}
        store.put("ab/x", b"kept")
        store.delete("a/")
        return store.folder("a"), store.get("ab/x"), store.count("n"), store.count("n")

    assert on_threads(1, play) == [({}, b"kept", 1, 2)]


def test_a_barrier_that_timed_out_fails_for_the_late_rank_too_and_can_be_used_again():
    def play(store, rank):
        if rank:
            store.get("gave up", 60)
        first = store.meet("name", 0.01)
        store.put("gave up" if rank == 0 else "came late", b"")
        store.get("came late", 60)
        return first, store.meet("name", 60)

    assert on_threads(2, play) == [(False, True)] * 2


def test_put_like_matches_device_put():
    device = jax.devices()[3]
    named = jax.NamedSharding(jax.sharding.Mesh([device], ("x",)), jax.P("x"))
    models = [
        jnp.zeros(2),
        jnp.full(2, 0.0),
        *(jax.device_put(np.zeros(2), at) for at in (device, named)),
    ]
    placed = private.put_like([np.array([1, 2], np.int32)] * 4, models)
    for array, model in zip(placed, models, strict=True):
        assert (array.sharding, array.committed) == (model.sharding, model.committed)
        assert (array.dtype, array.weak_type, (array + 1).tolist()) == (np.int32, False, [2, 3])


def test_the_state_of_a_lone_process():
    jax.devices()
    seen = []
    jax.make_jaxpr(lambda: seen.append(private.tracing()))()
    assert seen == [True] and not private.tracing()
    assert private.backend_started() and private.connection() is None
    assert not private.survives_failures()


def test_jax_detects_a_cluster_that_we_do_not_know(monkeypatch):
    from jax._src.clusters import ClusterEnv

    monkeypatch.setattr(ClusterEnv, "_cluster_types", [])
    assert not private.cluster_detected()

    class Elsewhere(ClusterEnv):
        is_env_present = classmethod(lambda cls: True)

    assert private.cluster_detected()
