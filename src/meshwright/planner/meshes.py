"""The meshes that are worth trying on a target."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from meshwright.hardware.target import Target
from meshwright.hardware.topology import Topology
from meshwright.mesh.construction import abstract_mesh
from meshwright.model.errors import MeshwrightError
from meshwright.model.units import plural

_NAMES = "xyz"


def meshes(target: Target, axes: int) -> list[dict[str, int]]:
    """Every mesh with that many axes that the links tell apart, the most even first."""
    found: dict[Any, dict[str, int]] = {}
    for shape in sorted(_factorings(target.size, axes), key=lambda s: (max(s), s[::-1])):
        sizes = dict(zip(_NAMES, shape, strict=False))
        topology = Topology(target, sizes)
        prices = [
            (
                size,
                *(topology.seconds(kind, [axis], 2**30) for kind in ("all-gather", "all-to-all")),
            )
            for axis, size in sizes.items()
        ]
        found.setdefault(tuple(sorted(prices)), sizes)
    return list(found.values())


def _factorings(count: int, parts: int) -> Iterator[tuple[int, ...]]:
    divisors = [n for n in range(2, count) if count % n == 0]
    for rest in itertools.product(divisors, repeat=parts - 1):
        if count % math.prod(rest) == 0 and (parts == 1 or count > math.prod(rest)):
            yield count // math.prod(rest), *rest


def fixed_mesh(mesh: Any, count: int) -> dict[str, int]:
    """The sizes of the user's mesh: JAX's own, or a dict in which -1 takes the devices left."""
    given = getattr(mesh, "shape", mesh)
    if not isinstance(given, Mapping):
        raise MeshwrightError(
            f"mesh is {mesh!r}", "give names and sizes, as in {'data': -1, 'model': 4}, or a Mesh"
        )
    rest = [axis for axis, size in given.items() if size == -1][:1]
    sizes = dict(abstract_mesh({**given, **dict.fromkeys(rest, 1)}).shape)
    sizes.update(dict.fromkeys(rest, max(1, count // math.prod(sizes.values()))))
    if (size := math.prod(sizes.values())) != count:
        raise MeshwrightError(
            f"the mesh {dict(given)} has {plural(size, 'device')}, but the target has {count}",
            f"give sizes whose product is {count}, or name a target of {size}",
        )
    return sizes
