"""The user's names for the mesh's axes, which XLA keeps only here and there."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from meshwright.hlo.graph import instructions_of

Axes = tuple[tuple[str, int], ...]

_SHARDY_MESH = re.compile(r'sdy\.mesh ?(?:@\w+ = )?<\[((?:"[^"]*"=\d{1,9},? ?)*+)\]')
_SHARDY_AXIS = re.compile(r'"([^"]*)"=(\d+)')
_MADE_UP = re.compile(r"_?axis_\d+")


def find_meshes(original: Any, stablehlo: str, compiled: Any, devices: int) -> list[dict[str, int]]:
    """Each mesh of all the devices, commonest first, from the first place that names any."""
    before = _in_module(original) if original else ()
    for found in (before, _in_shardy(stablehlo), _in_module(compiled)):
        counted = Counter(axes for axes in found if _is_users_mesh(axes, devices))
        if counted:
            return [dict(axes) for axes, _ in counted.most_common()]
    return []


def _in_module(module: Any) -> Iterator[Axes]:
    for attribute in module.attributes.entries:
        if attribute.key == "xla.sdy.meshes":
            yield from _in_shardy(attribute.value)
    meshes = [sharding.named.mesh for sharding in module.parameter_shardings]
    for proto in instructions_of(module):
        meshes += [proto.sharding.named.mesh] if proto.HasField("sharding") else []
        meshes += [proto.mesh_groups.mesh] if proto.HasField("mesh_groups") else []
    for mesh in meshes:
        if not (mesh.device_ids or mesh.iota.reshape):  # else its devices are in another order
            yield tuple((axis.name, axis.size) for axis in mesh.axes)


def _in_shardy(text: str) -> Iterator[Axes]:
    for axes in _SHARDY_MESH.findall(text):
        yield tuple((_unescape(name), int(size)) for name, size in _SHARDY_AXIS.findall(axes))


def _unescape(name: str) -> str:
    """MLIR writes each byte beyond ASCII as two hexadecimal digits."""
    data = re.sub(rb"\\+([0-9A-F]{2})", lambda found: bytes([int(found[1], 16)]), name.encode())
    return data.decode(errors="replace")


def _is_users_mesh(axes: Axes, devices: int) -> bool:
    named = all(isinstance(n, str) and not _MADE_UP.fullmatch(n) and size > 0 for n, size in axes)
    return bool(axes) and named and math.prod(dict(axes).values()) == devices
