"""Run a script without allocating its large arrays.

A large result is *hollow*: a true `jax.Array`, with its type and sharding, whose buffers have been
deleted. Frameworks cannot tell it from any other, and whatever slips past the hooks here fails
instead of reading made-up values. A hollow array remembers how to compute itself, in case the
script reads it and that is affordable.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import array, core, dispatch, pjit, sharding_impls
from jax._src.interpreters import mlir, pxla
from jax._src.lib import xla_client
from jax._src.random.prng import PRNGKeyArray
from jax.sharding import NamedSharding, make_single_device_sharding

from meshwright.model.errors import AbstractRead, MeshwrightError
from meshwright.model.units import format_bytes

SMALL = 2**20  # bytes, over all devices. Anything larger is hollow until it is read.
AFFORDABLE = 512 * 2**20  # the most that is computed for one read, or kept for later ones
_RECIPE = "_meshwright_recipe"


@dataclass(eq=False, slots=True)
class _Recipe:
    """`run(*inputs)` gives the values of some hollow arrays, and allocates `cost` bytes."""

    run: Callable[..., Sequence[Any]]
    inputs: Sequence[Any]
    cost: float
    values: Sequence[Any] | None = None


def hollow(aval: Any, sharding: Any, committed: bool, recipe: _Recipe | None, index: int) -> Any:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        physical = core.physical_aval(aval), sharding_impls.physical_sharding(aval, sharding)
        return PRNGKeyArray(aval.dtype._impl, hollow(*physical, committed, recipe, index))
    stubs = [
        _put(
            core.ShapedArray((), aval.dtype),
            make_single_device_sharding(d),
            [np.zeros((), aval.dtype)],
            [d],
        )
        for d in sharding._addressable_device_assignment
    ]
    made = array.ArrayImpl(
        core.update_aval_with_sharding(aval, sharding),
        sharding,
        stubs,
        committed,
        _skip_checks=True,
    )
    made.delete()
    setattr(made, _RECIPE, (recipe, index))
    return made


def hollow_like(leaf: Any) -> Any:
    """A `ShapeDtypeStruct` as an array. Anything else stays as it is."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    sharding = leaf.sharding or make_single_device_sharding(pxla.get_default_device())
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        raise MeshwrightError(
            "eqx.filter_jit cannot take arguments on an abstract mesh",
            "split the model with eqx.partition, and explain a jax.jit function of its arrays",
        )
    aval = core.ShapedArray(leaf.shape, leaf.dtype, leaf.weak_type)
    return hollow(aval, sharding, leaf.sharding is not None, None, 0)


_put = pxla.batched_device_put


def _base(value: Any) -> Any:
    return getattr(value, "_base_array", value)


def is_hollow(value: Any) -> bool:
    return isinstance(_base(value), array.ArrayImpl) and hasattr(_base(value), _RECIPE)


def _bytes(aval: Any, sharding: Any = None) -> int:
    """What an array takes on all its devices together."""
    if not hasattr(aval, "dtype"):
        return 0
    if sharding is None:
        return aval.size * aval.dtype.itemsize
    return math.prod(sharding.shard_shape(aval.shape)) * aval.dtype.itemsize * sharding.num_devices


def _all_bytes(jaxpr: Any) -> Iterator[int]:
    for eqn in jaxpr.eqns:
        yield from (_bytes(var.aval) for var in eqn.outvars)
    for inner in core.subjaxprs(jaxpr):
        yield from _all_bytes(inner)


class _Deferral:
    def __init__(self) -> None:
        self.execute = pjit._pjit_call_impl_python
        self.transfer = dispatch._batched_device_put_impl
        self.assemble = array.make_array_from_single_device_arrays
        self.computing = False
        self.kept_bytes = 0

    def defer(
        self,
        run: Any,
        inputs: Sequence[Any],
        outputs: list[tuple[Any, Any, bool]],
        scratch: int = 0,
    ) -> list[Any]:
        """`run(*inputs)`, or hollow arrays as `outputs` describe: (type, sharding, committed)."""
        cost = scratch + sum(_bytes(aval, sharding) for aval, sharding, _ in outputs)
        if self.computing or (cost <= SMALL and not any(map(is_hollow, inputs))):
            return list(run(*inputs))
        self.kept_bytes += sum(x.nbytes for x in inputs if isinstance(x, np.ndarray))
        holds_host_data = any(isinstance(x, np.ndarray) and x.nbytes > SMALL for x in inputs)
        hopeless = cost > AFFORDABLE or (holds_host_data and self.kept_bytes > AFFORDABLE)
        recipe = None if hopeless else _Recipe(run, inputs, cost)
        return [hollow(*described, recipe, n) for n, described in enumerate(outputs)]

    def call(self, *args: Any, **params: Any) -> tuple[Any, ...]:
        # A recipe may need a donated input later. With no executable returned, JAX caches no
        # shortcut past this hook.
        params["donated_invars"] = (False,) * len(args)
        jaxpr = params["jaxpr"]

        def run(*inputs: Any) -> Sequence[Any]:
            return self.plainly(self.execute, *inputs, **params)[0]

        scratch = max((*_all_bytes(jaxpr.jaxpr), *map(_bytes, jaxpr.out_avals)), default=0)
        if not all(isinstance(a, core.ShapedArray) for a in (*jaxpr.in_avals, *jaxpr.out_avals)):
            return run(*map(self.value, args)), None, None, []  # a mutable array cannot wait
        if self.computing or (
            scratch <= SMALL and not any(map(is_hollow, args)) and _on_one_device(args, params)
        ):
            return run(*args), None, None, []
        shardings, committed = _result_shardings(args, params)
        outputs = [(a, s, committed) for a, s in zip(jaxpr.out_avals, shardings, strict=True)]
        return self.defer(run, args, outputs, scratch), None, None, []

    def device_put(self, *xs: Any, **options: Sequence[Any]) -> list[Any]:
        results = []
        for n, x in enumerate(xs):
            own = {key: values[n : n + 1] for key, values in options.items()}
            own["copy_semantics"] = [dispatch.ArrayCopySemantics.REUSE_INPUT]
            place = getattr(own["devices"][0], "sharding", own["devices"][0])
            if isinstance(place, jax.Device):
                place = make_single_device_sharding(place)
            committed = isinstance(place, jax.sharding.Sharding) or getattr(x, "committed", False)
            if not isinstance(place, jax.sharding.Sharding):
                place = getattr(x, "sharding", None) or make_single_device_sharding(
                    pxla.get_default_device()
                )
            described = core.shaped_abstractify(x), place, committed
            results += self.defer(
                lambda x, own=own: self.plainly(self.transfer, x, **own), [x], [described]
            )
        return results

    def from_shards(
        self, aval: Any, sharding: Any, xs: Any, devices: Any, committed: bool = True, **more: Any
    ) -> Any:
        def run(*shards: Any) -> list[Any]:
            return [_put(aval, sharding, list(shards), devices, committed, **more)]

        return self.defer(run, xs, [(aval, sharding, committed)])[0]

    def from_arrays(self, shape: Any, sharding: Any, arrays: Any, **more: Any) -> Any:
        if not any(map(is_hollow, arrays)):
            return self.assemble(shape, sharding, arrays, **more)
        described = core.ShapedArray(tuple(shape), arrays[0].dtype), sharding, True
        return self.defer(
            lambda *xs: [self.assemble(shape, sharding, list(xs), **more)], arrays, [described]
        )[0]

    def plainly(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        before, self.computing = self.computing, True
        try:
            with core.eval_context():
                return function(*args, **kwargs)
        finally:
            self.computing = before

    def value(self, wanted: Any) -> Any:
        """The real array behind a hollow one."""
        if not is_hollow(wanted):
            return wanted
        for recipe in _plan(wanted):
            recipe.values = self.plainly(recipe.run, *map(self.value, recipe.inputs))
            recipe.inputs = ()
        recipe, index = getattr(_base(wanted), _RECIPE)
        found = recipe.values[index]
        return _base(found) if wanted is _base(wanted) else found


def _plan(wanted: Any) -> list[_Recipe]:
    """The recipes yet to run for an array, inputs first."""
    order: list[_Recipe] = []
    stack, seen, cost = [(getattr(_base(wanted), _RECIPE)[0], False)], set(), 0.0
    while stack:
        recipe, ready = stack.pop()
        if ready:
            order.append(recipe)
        elif recipe is None or (recipe not in seen and recipe.values is None):
            cost += math.inf if recipe is None else recipe.cost
            if cost > AFFORDABLE:
                raise AbstractRead(
                    f"the script reads the value of a {core.typeof(wanted).str_short(True)} array, "
                    f"which would take over {format_bytes(AFFORDABLE)} to compute"
                )
            seen.add(recipe)
            stack.append((recipe, True))
            stack += [(getattr(_base(x), _RECIPE)[0], False) for x in recipe.inputs if is_hollow(x)]
    return order


def _on_one_device(args: Sequence[Any], params: dict[str, Any]) -> bool:
    shardings = (
        *(getattr(arg, "sharding", None) for arg in args),
        *params["in_shardings"],
        *params["out_shardings"],
        *(found for found, _ in dispatch.get_intermediate_shardings(params["jaxpr"].jaxpr)),
    )
    many = (s for s in shardings if isinstance(s, jax.sharding.Sharding))
    return params["ctx_mesh"].empty and not any(
        isinstance(s, NamedSharding) or s.num_devices > 1 for s in many
    )


def _result_shardings(args: Sequence[Any], params: dict[str, Any]) -> tuple[Sequence[Any], bool]:
    """Where a call's results would lie, and whether they are committed there.

    Only the compiler can say in general, but a model's initialisation can take minutes to compile.
    """
    stated = params["out_shardings"]
    if all(
        isinstance(s, NamedSharding)
        and isinstance(s.mesh, jax.sharding.Mesh)
        and not mlir.contains_unconstrained(s)
        for s in stated
    ):
        return stated, True
    if _on_one_device(args, params) and not any(
        isinstance(s, jax.sharding.Sharding) for s in stated
    ):
        fixed = [arg.sharding for arg in args if getattr(arg, "committed", False)]
        place = fixed[0] if fixed else make_single_device_sharding(pxla.get_default_device())
        return [place] * len(stated), bool(fixed)
    lowering = pjit._resolve_and_lower(
        [pjit.convert_to_metaty(arg) for arg in args],
        **params,
        lowering_platforms=None,
        lowering_parameters=mlir.LoweringParameters(),
        pgle_profiler=None,
    )
    return lowering.compile()._out_shardings, lowering.compile_args["committed"]


@contextmanager
def deferring() -> Iterator[None]:
    """While this is open, large arrays are hollow. It affects the whole process."""
    deferral, cls = _Deferral(), array.ArrayImpl
    read, wait = cls._value.fget, xla_client.batched_block_until_ready

    def unless_hollow(name: str, instead: Callable[..., Any]) -> tuple[Any, str, Any]:
        usual = getattr(cls, name)
        return cls, name, lambda x, *a, **k: (instead if is_hollow(x) else usual)(x, *a, **k)

    def describe(x: Any) -> str:
        return f"Array(shape={x.shape}, dtype={x.dtype.name}, not computed)"

    def shards(x: Any, usual: Any = cls.addressable_shards) -> Any:
        return _hollow_shards(x) if is_hollow(x) else usual.__get__(x, cls)

    hooks = [
        (pjit, "_pjit_call_impl_python", deferral.call),
        (dispatch, "_batched_device_put_impl", deferral.device_put),
        (pxla, "batched_device_put", deferral.from_shards),
        (array, "make_array_from_single_device_arrays", deferral.from_arrays),
        (jax, "make_array_from_single_device_arrays", deferral.from_arrays),
        (
            xla_client,
            "batched_block_until_ready",
            lambda xs: wait([x for x in xs if not is_hollow(x)]),
        ),
        (cls, "_value", property(lambda x: read(deferral.value(x)))),
        (cls, "addressable_shards", property(shards)),
        unless_hollow("_check_if_deleted", lambda x: None),
        unless_hollow("copy_to_host_async", lambda x: None),
        unless_hollow("block_until_ready", lambda x: x),
        unless_hollow("addressable_data", lambda x, n: _hollow_shards(x)[n].data),
        unless_hollow("__repr__", describe),
        unless_hollow("__str__", describe),
    ]
    jax.clear_caches()  # calls that JAX has seen before would skip the hooks
    with ExitStack() as stack:
        for owner, name, hook in hooks:
            stack.enter_context(mock.patch.object(owner, name, hook))
        yield


def _hollow_shards(x: Any) -> list[Any]:
    aval = core.ShapedArray(x.sharding.shard_shape(x.shape), x.dtype)
    shards = []
    for n, device in enumerate(x.sharding._addressable_device_assignment):
        recipe = _Recipe(lambda whole, n=n: [whole.addressable_shards[n].data], [x], 0)
        data = hollow(aval, make_single_device_sharding(device), True, recipe, 0)
        shards.append(array.Shard(device, x.sharding, x.shape, data))
    return shards
