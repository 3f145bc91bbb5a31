"""Arrays with a type and a sharding but no data.

A hollow array is a true `jax.Array` whose buffers have been deleted. Frameworks cannot tell it from
any other, and a read that nobody has provided for fails instead of giving made-up values. It may
carry a recipe, by which its value can be computed after all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import array, core, sharding_impls
from jax._src.interpreters import pxla
from jax._src.interpreters.pxla import batched_device_put
from jax._src.random.prng import PRNGKeyArray
from jax.sharding import make_single_device_sharding

from meshwright.model.errors import AbstractRead, MeshwrightError
from meshwright.model.units import format_bytes

#: The most bytes that are computed for one read.
AFFORDABLE = 512 * 2**20
_RECIPE = "_meshwright_recipe"


@dataclass(eq=False, slots=True)
class Recipe:
    """`run(*inputs)` gives the values of some hollow arrays, and allocates `cost` bytes."""

    run: Callable[..., Sequence[Any]]
    inputs: Sequence[Any]
    cost: int
    values: Sequence[Any] | None = None


def hollow(
    aval: Any, sharding: Any, committed: bool, recipe: Recipe | None = None, index: int = 0
) -> Any:
    """An array whose value is the result of `recipe` at `index`."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        physical = core.physical_aval(aval), sharding_impls.physical_sharding(aval, sharding)
        return PRNGKeyArray(aval.dtype._impl, hollow(*physical, committed, recipe, index))
    scalar, zero = core.ShapedArray((), aval.dtype), np.zeros((), aval.dtype)
    stubs = [
        batched_device_put(scalar, make_single_device_sharding(device), [zero], [device])
        for device in sharding._addressable_device_assignment
    ]
    aval = core.update_aval_with_sharding(aval, sharding)
    made = array.ArrayImpl(aval, sharding, stubs, committed, _skip_checks=True)
    made.delete()
    setattr(made, _RECIPE, (recipe, index))
    return made


def hollow_like(leaf: Any) -> Any:
    """A `ShapeDtypeStruct` as an array. Anything else stays as it is."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if isinstance(getattr(leaf.sharding, "mesh", None), jax.sharding.AbstractMesh):
        raise MeshwrightError(
            "eqx.filter_jit cannot take arguments on an abstract mesh",
            "split the model with eqx.partition, and explain a jax.jit function of its arrays",
        )
    aval = core.ShapedArray(leaf.shape, leaf.dtype, leaf.weak_type)
    return hollow(aval, leaf.sharding or default_sharding(), leaf.sharding is not None)


def hollow_shards(whole: Any) -> list[Any]:
    aval, shards = core.ShapedArray(whole.sharding.shard_shape(whole.shape), whole.dtype), []
    for n, device in enumerate(whole.sharding._addressable_device_assignment):
        recipe = Recipe(lambda real, n=n: [real.addressable_shards[n].data], [whole], 0)
        data = hollow(aval, make_single_device_sharding(device), True, recipe)
        shards.append(array.Shard(device, whole.sharding, whole.shape, data))
    return shards


def default_sharding() -> Any:
    return make_single_device_sharding(pxla.get_default_device())


def is_hollow(value: Any) -> bool:
    return isinstance(_base(value), array.ArrayImpl) and hasattr(_base(value), _RECIPE)


def real(wanted: Any) -> Any:
    """The computed array behind a hollow one. Anything else stays as it is."""
    if not is_hollow(wanted):
        return wanted
    for step in _plan(wanted):
        step.values, step.inputs = step.run(*map(real, step.inputs)), ()
    recipe, index = getattr(_base(wanted), _RECIPE)
    found = recipe.values[index]
    return _base(found) if wanted is _base(wanted) else found


def _base(value: Any) -> Any:
    """A key array wraps an array of integers."""
    return getattr(value, "_base_array", value)


def _plan(wanted: Any) -> list[Recipe]:
    """The recipes yet to run for an array, inputs first."""
    order: list[Recipe] = []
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
