"""The machine that an analysis is for, and the names that people give it."""

import difflib
import math
import re
from dataclasses import dataclass

from meshwright.hardware.chips import CHIPS, Chip
from meshwright.model.errors import MeshwrightError

MAX_DEVICES = 16384
_EXAMPLES = "cpu:8, v4:2x2x4, v5e:8x8, v5p:4x4x4, v6e:4x4, v5litepod-64, a100:8 or h100:64"
_ALIASES = {"v5litepod": "v5e", "v5lite": "v5e", "trillium": "v6e"}
_NAME = re.compile(r"(?:tpu[-_ ]?)?([a-z][a-z0-9]*)\s*([:-])\s*(\d{1,9}(?:\s*x\s*\d{1,9})*)")


@dataclass(frozen=True, slots=True)
class Target:
    """Some chips of one kind: `shape` is a TPU slice's dimensions, or else `(count,)`."""

    chip: Chip
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.chip.name}:{'x'.join(map(str, self.shape))}"


def parse_target(name: str | Target) -> Target:
    """Read "cpu:8", "v5e:8x8", "h100:64" or a Cloud name such as "v5litepod-64"."""
    if isinstance(name, Target):
        return name
    if not isinstance(name, str):
        raise MeshwrightError(f"a target is a string, not {name!r}", f"write one like {_EXAMPLES}")
    found = _NAME.fullmatch(name.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x"))
    chip = CHIPS.get(_ALIASES.get(found[1], found[1])) if found else None
    if found is None or chip is None:
        raise MeshwrightError(f"unknown target {name!r}", _suggestion(name))
    shape = tuple(int(size) for size in found[3].split("x"))
    if not 1 <= math.prod(shape) <= MAX_DEVICES:
        raise MeshwrightError(
            f"target {name!r} has {math.prod(shape)} devices", f"ask for 1 to {MAX_DEVICES}"
        )
    if len(shape) == 1 and chip.torus_dims:
        # Cloud names of the 3-D generations count cores, two to a chip.
        cores = 2 if found[2] == "-" and chip.torus_dims == 3 else 1
        shape = _slice_of(chip, shape[0] / cores, name)
    if len(shape) != (chip.torus_dims or 1):
        example = Target(chip, (4,) * chip.torus_dims or (math.prod(shape),))
        needs = f"{chip.torus_dims} dimensions" if chip.torus_dims else "a device count"
        raise MeshwrightError(f"target {name!r} needs {needs}", f"write it like {example}")
    return Target(chip, shape)


def _slice_of(chip: Chip, count: float, name: str) -> tuple[int, ...]:
    """The usual slice with that many chips: the one nearest to a square or a cube."""
    slices = {4: (2, 2, 1)} if chip.torus_dims == 3 else {}
    shape = [1] * chip.torus_dims
    while math.prod(shape) <= (MAX_DEVICES if chip.torus_dims == 3 else 256):
        slices.setdefault(math.prod(shape), tuple(shape))  # type: ignore[arg-type]
        shape = sorted([shape[0] * 2, *shape[1:]])
    del slices[2]
    if count not in slices:
        nearest = Target(chip, slices[min(slices, key=lambda size: abs(size - count))])
        raise MeshwrightError(
            f"target {name!r} is not a standard {chip.name} slice",
            f"give the slice's dimensions, as in {nearest}",
        )
    return slices[int(count)]


def _suggestion(name: str) -> str:
    word = re.split(r"[:\-\s]", name.strip().lower())[0]
    if word in CHIPS:
        size = "x".join("4" * CHIPS[word].torus_dims) or "8"
        return f"give its size after a colon, as in {word}:{size}"
    close = difflib.get_close_matches(word, CHIPS, n=1)
    return (f"did you mean {close[0]}? " if close else "") + f"targets look like {_EXAMPLES}"
