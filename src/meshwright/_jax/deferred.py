"""Run a script without allocating its large arrays, by making them hollow where JAX makes them."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import array, core, dispatch, pjit
from jax._src.array import make_array_from_single_device_arrays
from jax._src.dispatch import _batched_device_put_impl
from jax._src.interpreters import mlir, pxla
from jax._src.interpreters.pxla import batched_device_put
from jax._src.lib import xla_client
from jax._src.pjit import _pjit_call_impl_python
from jax.sharding import NamedSharding, Sharding, make_single_device_sharding

from meshwright._jax.hollow import (
    AFFORDABLE,
    Recipe,
    default_sharding,
    hollow,
    hollow_shards,
    is_hollow,
    real,
)

_SMALL = 2**20  # bytes, over all devices. Anything larger is hollow until it is read.
Described = tuple[Any, Any, bool]  # a type, a sharding, and whether the array is committed to it


@contextmanager
def deferring() -> Iterator[None]:
    """While this is open, large arrays are hollow. It affects the whole process."""
    deferral, cls = _Deferral(), array.ArrayImpl
    read, shards = vars(cls)["_value"], vars(cls)["addressable_shards"]
    wait, shard = xla_client.batched_block_until_ready, pxla.shard_args

    def unless_hollow(name: str, instead: Callable[..., Any]) -> tuple[Any, str, Any]:
        usual = getattr(cls, name)
        return cls, name, lambda x, *a, **k: (instead if is_hollow(x) else usual)(x, *a, **k)

    def describe(x: Any) -> str:
        return f"Array(shape={x.shape}, dtype={x.dtype.name}, not computed)"

    def shards_of(x: Any) -> Any:
        return hollow_shards(x) if is_hollow(x) else shards.__get__(x, cls)

    def wait_for_real(xs: Sequence[Any]) -> None:
        wait([x for x in xs if not is_hollow(x)])

    def shard_real(shardings: Any, layouts: Any, copying: Any, xs: Any, *a: Any, **k: Any) -> Any:
        """Closed-over arrays reach an executable this way."""
        return shard(shardings, layouts, copying, [real(x) for x in xs], *a, **k)

    hooks = [
        (pjit, "_pjit_call_impl_python", deferral.call),
        (dispatch, "_batched_device_put_impl", deferral.device_put),
        (pxla, "batched_device_put", deferral.from_shards),
        (pxla, "shard_args", shard_real),
        (array, "make_array_from_single_device_arrays", deferral.from_arrays),
        (jax, "make_array_from_single_device_arrays", deferral.from_arrays),
        (xla_client, "batched_block_until_ready", wait_for_real),
        (cls, "_value", property(lambda x: read.__get__(real(x), cls))),
        (cls, "addressable_shards", property(shards_of)),
        unless_hollow("_check_if_deleted", lambda x: None),
        unless_hollow("copy_to_host_async", lambda x: None),
        unless_hollow("block_until_ready", lambda x: x),
        unless_hollow("addressable_data", lambda x, n: hollow_shards(x)[n].data),
        unless_hollow("__repr__", describe),
        unless_hollow("__str__", describe),
    ]
    jax.clear_caches()  # calls that JAX has seen before would skip the hooks
    with ExitStack() as stack:
        for owner, name, hook in hooks:
            stack.enter_context(mock.patch.object(owner, name, hook))
        yield


class _Deferral(threading.local):
    """Stand-ins for the functions by which JAX makes arrays, in any thread."""

    computing = False
    kept_bytes = 0  # of NumPy arrays that recipes keep alive

    def defer(
        self, work: Any, inputs: Sequence[Any], outputs: Sequence[Described], scratch: int = 0
    ) -> list[Any]:
        """`work(*inputs)` if that is small, or else hollow arrays that remember it."""
        cost = scratch + sum(_bytes(aval, sharding) for aval, sharding, _ in outputs)
        if self.computing or (cost <= _SMALL and not any(map(is_hollow, inputs))):
            return self.compute(work, *inputs)
        held = sum(x.nbytes for x in inputs if isinstance(x, np.ndarray))
        self.kept_bytes += held
        hopeless = cost > AFFORDABLE or (held > _SMALL and self.kept_bytes > AFFORDABLE)
        recipe = None if hopeless else Recipe(lambda *xs: self.compute(work, *xs), inputs, cost)
        return [hollow(*described, recipe, n) for n, described in enumerate(outputs)]

    def compute(self, work: Any, *inputs: Any) -> list[Any]:
        before, self.computing = self.computing, True
        try:
            with core.eval_context():
                return list(work(*inputs))
        finally:
            self.computing = before

    def call(self, *args: Any, **params: Any) -> tuple[Any, ...]:
        """With no executable returned, JAX caches no shortcut past this hook."""
        params["donated_invars"] = (False,) * len(args)  # a recipe may need them later
        jaxpr = params["jaxpr"]

        def work(*inputs: Any) -> Sequence[Any]:
            return _pjit_call_impl_python(*inputs, **params)[0]

        scratch = max((*_all_bytes(jaxpr.jaxpr), *map(_bytes, jaxpr.out_avals)), default=0)
        plain = all(isinstance(a, core.ShapedArray) for a in (*jaxpr.in_avals, *jaxpr.out_avals))
        small = scratch <= _SMALL and not any(map(is_hollow, args))
        # A write to a mutable array cannot wait.
        if self.computing or not plain or (small and _on_one_device(args, params)):
            return self.compute(work, *map(real, args)), None, None, []
        shardings, committed = _result_shardings(args, params)
        outputs = [(a, s, committed) for a, s in zip(jaxpr.out_avals, shardings, strict=True)]
        return self.defer(work, args, outputs, scratch), None, None, []

    def device_put(self, *xs: Any, **options: Sequence[Any]) -> list[Any]:
        results = []
        for n, x in enumerate(xs):
            own = {key: values[n : n + 1] for key, values in options.items()}
            own["copy_semantics"] = [dispatch.ArrayCopySemantics.REUSE_INPUT]
            work = functools.partial(_batched_device_put_impl, **own)
            results += self.defer(work, [x], [_destination(x, own["devices"][0])])
        return results

    def from_shards(
        self, aval: Any, sharding: Any, xs: Any, devices: Any, committed: bool = True, **more: Any
    ) -> Any:
        def work(*shards: Any) -> list[Any]:
            return [batched_device_put(aval, sharding, list(shards), devices, committed, **more)]

        return self.defer(work, xs, [(aval, sharding, committed)])[0]

    def from_arrays(self, shape: Any, sharding: Any, arrays: Any, **more: Any) -> Any:
        def work(*shards: Any) -> list[Any]:
            return [make_array_from_single_device_arrays(shape, sharding, list(shards), **more)]

        if not any(map(is_hollow, arrays)):
            return work(*arrays)[0]
        aval = core.ShapedArray(tuple(shape), arrays[0].dtype)
        return self.defer(work, arrays, [(aval, sharding, True)])[0]


def _destination(x: Any, asked: Any) -> Described:
    """Where `device_put` leaves `x`. It may be asked for a device, sharding, format or nothing."""
    place = getattr(asked, "sharding", asked)
    if isinstance(place, jax.Device):
        place = make_single_device_sharding(place)
    if isinstance(place, Sharding):
        return core.shaped_abstractify(x), place, True
    place = getattr(x, "sharding", None) or default_sharding()
    return core.shaped_abstractify(x), place, getattr(x, "committed", False)


def _bytes(aval: Any, sharding: Any = None) -> int:
    """What an array takes on all its devices together."""
    if not hasattr(aval, "dtype"):
        return 0
    if sharding is None:
        return aval.size * aval.dtype.itemsize
    return math.prod(sharding.shard_shape(aval.shape)) * aval.dtype.itemsize * sharding.num_devices


def _all_bytes(jaxpr: Any) -> Iterator[int]:
    for eqn in jaxpr.eqns:
        yield from (_bytes(var.aval) for var in (*eqn.invars, *eqn.outvars))
    for inner in core.subjaxprs(jaxpr):
        yield from _all_bytes(inner)


def _on_one_device(args: Sequence[Any], params: dict[str, Any]) -> bool:
    shardings = (
        *(getattr(arg, "sharding", None) for arg in args),
        *params["in_shardings"],
        *params["out_shardings"],
        *(found for found, _ in dispatch.get_intermediate_shardings(params["jaxpr"].jaxpr)),
    )
    return params["ctx_mesh"].empty and not any(
        isinstance(s, NamedSharding) or (isinstance(s, Sharding) and s.num_devices > 1)
        for s in shardings
    )


def _result_shardings(args: Sequence[Any], params: dict[str, Any]) -> tuple[Sequence[Any], bool]:
    """Where a call's results would lie, and whether they are committed there.

    Only the compiler can say in general, but a model's initialisation can take minutes to compile.
    """
    stated = params["out_shardings"]
    if all(map(_is_definite, stated)):
        return stated, True
    if _on_one_device(args, params) and not any(isinstance(s, Sharding) for s in stated):
        fixed = [arg.sharding for arg in args if getattr(arg, "committed", False)]
        return [fixed[0] if fixed else default_sharding()] * len(stated), bool(fixed)
    lowering = pjit._resolve_and_lower(
        [pjit.convert_to_metaty(arg) for arg in args],
        **params,
        lowering_platforms=None,
        lowering_parameters=mlir.LoweringParameters(),
        pgle_profiler=None,
    )
    return lowering.compile()._out_shardings, lowering.compile_args["committed"]


def _is_definite(sharding: Any) -> bool:
    return (
        isinstance(sharding, NamedSharding)
        and isinstance(sharding.mesh, jax.sharding.Mesh)
        and not mlir.contains_unconstrained(sharding)
    )
