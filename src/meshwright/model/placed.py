"""An argument or a result, and how it lies on the mesh."""

from dataclasses import dataclass

from meshwright.model.layout import Layout


@dataclass(frozen=True, slots=True)
class Placed:
    """`shape` is the whole array's, and `bytes` one device's share. `layout` is None if unknown."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    layout: Layout | None
    bytes: int
