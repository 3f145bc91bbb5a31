"""A figure as it is written, and as it sorts. What is not known is never written as zero."""

from collections.abc import Iterable
from dataclasses import dataclass

from meshwright.model.units import format_bytes
from meshwright.render.words import bytes_a_call

UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Figure:
    """`value` is None where the figure is unknown. `note` then says what is known."""

    text: str
    value: float | None
    note: str = ""


def size(count: int | None) -> Figure:
    return Figure(UNKNOWN if count is None else format_bytes(count), count)


def number(count: int | None) -> Figure:
    return Figure(UNKNOWN if count is None else f"{count:,}", count)


def per_call(events: Iterable[tuple[int, int | None]]) -> Figure:
    """The total of (bytes, runs) pairs."""
    known, note = bytes_a_call(events)
    if not note:
        return size(known)
    if known:
        return Figure(f"\N{GREATER-THAN OR EQUAL TO} {format_bytes(known)}", known, f"and {note}")
    return Figure(UNKNOWN, None, note)


def share(part: float | None, whole: float | None) -> float:
    """`part` in percent of `whole`, for the length of a bar."""
    return round(100 * min(1, max(0, part / whole)), 2) if part and whole else 0


def byte_ticks(top: int) -> list[tuple[float, str]]:
    """Marks for an axis: three to five multiples of a power of two, each with its place."""
    stride = 1 << (top // 5).bit_length()
    return [(share(at, top), round_bytes(at)) for at in range(0, top, stride)]


def round_bytes(count: float) -> str:
    return format_bytes(count).replace(".0 ", " ")
