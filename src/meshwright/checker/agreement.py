"""Compare the types that must agree, across a loop or between branches, and cast to them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from meshwright._jax.jaxprs import ShapedArray
from meshwright.graph.flatten import type_of
from meshwright.model.layout import Axes, Layout
from meshwright.rules.resharding import reshard


class Results:
    """Notes the types that a body returns, and casts those that `casts` has by flat position."""

    def __init__(self) -> None:
        self.avals: list[Any] = []
        self.paths: list[Any] = []
        self.casts: dict[int, Any] = {}

    def pass_on(self, result: Any) -> Any:
        pairs, tree = jax.tree.flatten_with_path(result)
        self.paths = [path for path, _ in pairs]
        self.avals = [jax.typeof(leaf) for _, leaf in pairs]
        if not self.casts:
            return result
        cast = (cast_to(x, self.casts.get(i, self.avals[i])) for i, (_, x) in enumerate(pairs))
        return jax.tree.unflatten(tree, cast)

    def after(self, f: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: self.pass_on(f(*args))

    def differences(self, others: Sequence[Any]) -> list[int]:
        """Where the types differ in sharding. None do if any differs in something else."""
        shapes = ([getattr(aval, "shape", None) for aval in each] for each in (self.avals, others))
        if next(shapes) != next(shapes):
            return []
        ends = (self.casts.get(index, aval) for index, aval in enumerate(self.avals))
        return [i for i, pair in enumerate(zip(ends, others, strict=True)) if not same_type(*pair)]


def same_mesh(a: Any, b: Any) -> bool:
    """Whether JAX takes the meshes of two types for the same."""
    meshes = a.sharding.mesh, b.sharding.mesh
    return (
        meshes[0] == meshes[1]
        or any(m.empty for m in meshes)
        or not any(m.explicit_axes for m in meshes)
    )


def same_type(a: Any, b: Any) -> bool:
    if not isinstance(a, ShapedArray):
        return True
    meshless = a.sharding.mesh.empty or b.sharding.mesh.empty
    alike = meshless or (same_mesh(a, b) and type_of(a).layout == type_of(b).layout)
    return alike and a.manual_axis_type.varying == b.manual_axis_type.varying


def newly_varying(have: Any, want: Any) -> Axes:
    return tuple(sorted(want.manual_axis_type.varying - have.manual_axis_type.varying))


def joined(aval: Any, others: Sequence[Any]) -> Any:
    """`aval`, varying wherever any of `others` does. A cast cannot make a value vary less."""
    varying = aval.manual_axis_type.varying.union(*(o.manual_axis_type.varying for o in others))
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=varying))


def common_type(avals: Sequence[Any]) -> Any:
    """The one of these types that the others reach most cheaply."""

    def cost(target: Any) -> int:
        layout: Layout = type_of(target).layout
        sizes = target.sharding.mesh.shape
        arrays = [type_of(aval) for aval in avals if same_mesh(aval, target)]
        return sum(m.wire_bytes for a in arrays for m in reshard(a, a.layout, layout, sizes))

    return joined(min([a for a in avals if not a.sharding.mesh.empty] or avals, key=cost), avals)


def cast_to(x: Any, want: Any) -> Any:
    have = jax.typeof(x)
    if same_type(have, want):
        return x
    if not same_mesh(have, want) or type_of(have).layout != type_of(want).layout:
        x = jax.reshard(x, want.sharding)
    axes = newly_varying(have, want)
    return jax.lax.pcast(x, axes, to="varying") if axes else x
