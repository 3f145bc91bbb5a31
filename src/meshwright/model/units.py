"""Quantities as people read and type them."""

import math
import numbers
import re

from meshwright.model.errors import MeshwrightError

_SIZE = re.compile(
    r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(?:(?P<prefix>[kmgtp])(?P<binary>i)?)?b?"
)


def format_bytes(count: float) -> str:
    """`1048576` as "1.0 MiB"."""
    if abs(count) < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):  # noqa: B007
        count /= 1024
        if abs(count) < 1023.5:
            break
    return f"{count:.1f} {unit}" if abs(count) < 99.95 else f"{count:.0f} {unit}"


def plural(count: int, noun: str, many: str | None = None) -> str:
    """`(2, "trip")` as "2 trips"."""
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"


def parse_bytes(size: str | float) -> int:
    """Read a number of bytes, or a size such as "14GB" (decimal) or "14 GiB" (binary)."""
    count = math.nan
    if isinstance(size, str):
        if found := _SIZE.fullmatch(size.strip().lower()):
            power = " kmgtp".index(found["prefix"] or " ")
            count = float(found["number"]) * (1024 if found["binary"] else 1000) ** power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = float(size)
    if not 0 <= count < math.inf:
        raise MeshwrightError(
            f"cannot read {size!r} as a size", "write it like 14GiB, 500 MB or a number of bytes"
        )
    return round(count)
