"""The layouts that the user fixes for arguments, by path."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from meshwright.graph.nodes import Pin, Value
from meshwright.model.errors import MeshwrightError
from meshwright.model.layout import AxisSizes, axes_in, format_spec, ways
from meshwright.model.spelling import did_you_mean
from meshwright.planner.state import keys_of


def checked_pins(pins: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(pins, Mapping | None):
        raise MeshwrightError(f"pins is {pins!r}", "give a dict, as in {'batch': P('data')}")
    for path, spec in (pins or {}).items():
        if not isinstance(path, str) or not isinstance(spec, PartitionSpec | NamedSharding):
            raise MeshwrightError(
                f"cannot pin {path!r} to {spec!r}",
                "map a path to a PartitionSpec, as in {'params.embed': P('model')}",
            )
    return dict(pins or {})


def pin_arguments(arguments: Sequence[Value], pins: Mapping[str, Any]) -> None:
    """A path names an array or all below it, and `*` stands for any text. Later pins win."""
    paths = ["/".join(keys_of(value.path or "")) for value in arguments]
    chosen = {}
    for path, sharding in pins.items():
        pattern = "/".join(keys_of(path))
        found = [
            value
            for value, own in zip(arguments, paths, strict=True)
            if fnmatch.fnmatchcase(own, pattern) or fnmatch.fnmatchcase(own, f"{pattern}/*")
        ]
        if not found:
            keys = [own.split("/") for own in paths]
            known = {".".join(each[: n + 1]): None for each in keys for n in range(len(each))}
            roots = ", ".join(dict.fromkeys(each[0] for each in keys)) or "none"
            hint = did_you_mean(pattern.replace("/", "."), known) or f"the arguments are {roots}"
            raise MeshwrightError(f"no argument has the path {path!r}", hint)
        chosen.update(dict.fromkeys(found, getattr(sharding, "spec", sharding)))
    for value, spec in chosen.items():
        if any(spec.partitions[len(value.shape) :]):
            raise MeshwrightError(
                f"{spec} has more dimensions than {value.path}, {value.type.text}",
                "pin it with a shorter spec, or narrow the path",
            )
        value.pin = Pin.of(spec, len(value.shape))


def require_fit(arguments: Sequence[Value], sizes: AxisSizes | None) -> None:
    """`sizes` is None where the mesh is still to be found."""
    for value in arguments:
        if value.pin is None:
            continue
        layout = value.pin.layout
        axes, what = axes_in(layout), f"{value.path} is pinned to {format_spec(layout)}"
        if stray := [axis for axis in axes if axis not in (sizes or ())]:
            holder = f"the mesh {sizes} has" if sizes else "there is"
            raise MeshwrightError(
                f"{what}, but {holder} no axis {stray[0]!r}",
                "use its axes" if sizes else f"fix the mesh too, as in mesh={{{stray[0]!r}: -1}}",
            )
        if len(set(axes)) < len(axes):
            raise MeshwrightError(f"{what}, which uses an axis twice", "use each axis once")
        for size, dim in zip(value.shape, layout, strict=True):
            if size % (count := ways(dim, sizes or {})):
                raise MeshwrightError(
                    f"{what}, but {count} shards do not divide its dimension of {size}",
                    "pin another dimension, or pad this one",
                )
