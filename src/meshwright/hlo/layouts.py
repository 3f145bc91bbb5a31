"""Which mesh axes split an array, from either of XLA's spellings of a sharding."""

import math
from typing import Any

import numpy as np

from meshwright.hlo.groups import digit_of, iota
from meshwright.model.layout import Axes, AxisSizes, Layout, whole

_REPLICATED, _TUPLE, _TILED = 0, 2, 3


def leaf_shardings(shardings: Any) -> list[Any]:
    """One sharding for each array, with tuples opened."""
    return [
        leaf
        for sharding in shardings
        for leaf in (leaf_shardings(sharding.elements) if sharding.kind == _TUPLE else [sharding])
    ]


def layout_on(mesh: AxisSizes, sharding: Any, rank: int) -> Layout | None:
    """None where whole axes of `mesh` cannot describe the sharding."""
    named = sharding.named
    if named.unreduced or any(sharding.last_tile_kinds) or named.mesh.HasField("iota"):
        return None
    if any(dimension.axes for dimension in named.dimensions):
        blocks = _named_blocks(named)
    elif sharding.kind == _TILED:
        blocks = _tiled_blocks(sharding)[:rank]
    else:
        return whole(rank) if sharding.kind == _REPLICATED else None
    found = [_axes(mesh, block) for block in blocks]
    return None if None in found else tuple(axes or () for axes in found)


def _tiled_blocks(sharding: Any) -> list[np.ndarray]:
    """For each dimension, the block of it that each device holds."""
    devices = np.array(sharding.devices) if sharding.devices else iota(sharding)
    return list(np.unravel_index(np.argsort(devices), tuple(sharding.tiles)))


def _named_blocks(named: Any) -> list[np.ndarray]:
    sizes = [axis.size for axis in named.mesh.axes]
    places = np.argsort(named.mesh.device_ids or np.arange(math.prod(sizes)))
    blocks = []
    for dimension in named.dimensions:
        block = np.zeros_like(places)
        for axis in dimension.axes:
            size, stride = digit_of(axis, sizes)
            block = block * size + places // stride % size
        blocks.append(block)
    return blocks


def _axes(mesh: AxisSizes, block: np.ndarray) -> Axes | None:
    """The axes, major to minor, whose coordinates spell each device's block."""
    if not mesh or len(block) != math.prod(mesh.values()):
        return None
    coordinates = np.unravel_index(np.arange(len(block)), tuple(mesh.values()))
    at = dict(zip(mesh, coordinates, strict=True))
    # One step along an axis moves by one block, times the sizes of the axes minor to it.
    moved = {axis: block[np.argmax(at[axis] == 1)] for axis in mesh}
    axes = tuple(sorted(filter(moved.get, mesh), key=lambda axis: -moved[axis]))
    spelled = np.zeros_like(block)
    for axis in axes:
        spelled = spelled * mesh[axis] + at[axis]
    return axes if np.array_equal(block, spelled) else None
