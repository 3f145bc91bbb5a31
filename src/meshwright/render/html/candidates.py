"""The meshes that a search tried, placed by time and memory."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from meshwright.planner.plan import Candidate
from meshwright.render.html.figures import UNKNOWN, Figure, byte_ticks, round_bytes, share, size
from meshwright.render.html.tables import Cell, Code, Table, table
from meshwright.render.words import format_mesh, format_seconds

#: The room that a label takes, in percent of the chart: across for each letter, and up.
_LETTER, _LINE = 0.9, 8
#: Figures further apart than this ratio get a logarithmic scale.
_WIDEST_LINEAR = 12


@dataclass(frozen=True, slots=True)
class Dot:
    """Places are in percent, or None for a figure that is unknown."""

    name: str
    outcome: str
    left: float | None
    bottom: float | None
    labelled: bool = False
    leftward: bool = False


@dataclass(frozen=True, slots=True)
class Scale:
    place: Callable[[float], float]
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False


@dataclass(frozen=True, slots=True)
class CandidateChart:
    time: Scale
    memory: Scale
    limit: int | None
    dots: Sequence[Dot]
    table: Table


def candidate_chart(candidates: Sequence[Candidate], limit: int | None) -> CandidateChart:
    times = [each.seconds for each in candidates if _is_known(each.seconds)]
    peaks = [each.peak_bytes for each in candidates if each.peak_bytes is not None]
    time, memory = _time_scale(times), _memory_scale([*peaks, *filter(None, [limit])])
    dots: list[Dot] = []
    for each in sorted(candidates, key=lambda each: each.outcome != "chosen"):
        left = time.place(each.seconds) if _is_known(each.seconds) else None
        bottom = None if each.peak_bytes is None else memory.place(each.peak_bytes)
        if left is not None or bottom is not None:
            dots.append(Dot(format_mesh(each.mesh), each.outcome, left, bottom))
    columns = ["Mesh", "Outcome", ">Time", ">Peak memory", "Why"]
    listed = table("Candidates", columns, candidates, _row, ">Time", ascending=True)
    return CandidateChart(time, memory, limit, _labelled(dots), listed)


def _is_known(seconds: float | None) -> TypeGuard[float]:
    return seconds is not None and 0 <= seconds < math.inf


def _row(each: Candidate) -> list[Cell]:
    time = Figure(UNKNOWN, None)
    if _is_known(each.seconds):
        bound = "\N{GREATER-THAN OR EQUAL TO} " if each.outcome == "bounded" else ""
        time = Figure(bound + format_seconds(each.seconds), each.seconds)
    return [Code(format_mesh(each.mesh)), each.outcome, time, size(each.peak_bytes), each.reason]


def _labelled(dots: list[Dot]) -> list[Dot]:
    """Each dot in turn gets its label on a side where that covers nothing, if there is one."""
    taken = [(x - 1, x + 1, y) for x, y in map(_spot, dots)]

    def is_free(start: float, end: float, height: float) -> bool:
        level = (span for span in taken if abs(span[2] - height) < _LINE)
        return start >= 0 and all(end <= a or b <= start for a, b, _ in level)

    def label(dot: Dot) -> Dot:
        (x, y), width = _spot(dot), _LETTER * len(dot.name)
        for leftward, span in (False, (x + 1, x + 1 + width, y)), (True, (x - 1 - width, x - 1, y)):
            if is_free(*span) and (leftward or span[1] <= 100):
                taken.append(span)
                return dataclasses.replace(dot, labelled=True, leftward=leftward)
        return dataclasses.replace(dot, leftward=x > 50)

    return list(map(label, dots))


def _spot(dot: Dot) -> tuple[float, float]:
    return 104 if dot.left is None else dot.left, -_LINE if dot.bottom is None else dot.bottom


def _time_scale(times: list[float]) -> Scale:
    if _is_wide(times):
        return _logarithmic(times, 10, format_seconds)
    top = 1.15 * max(times, default=0) or 1
    power = 10 ** math.floor(math.log10(top / 5))
    stride = next(power * n for n in (1, 2, 5, 10) if power * n >= top / 5)
    marks = [stride * n for n in range(math.ceil(top / stride))]
    return Scale(lambda at: share(at, top), [(share(at, top), format_seconds(at)) for at in marks])


def _memory_scale(peaks: list[int]) -> Scale:
    if _is_wide(peaks):
        return _logarithmic(peaks, 4, round_bytes)
    top = int(1.15 * max(peaks, default=0)) + 1
    return Scale(lambda at: share(at, top), byte_ticks(top))


def _is_wide(values: Sequence[float]) -> bool:
    return min(values, default=0) > 0 and max(values) > _WIDEST_LINEAR * min(values)


def _logarithmic(values: Sequence[float], base: int, write: Callable[[float], str]) -> Scale:
    low, high = math.log(min(values), base), math.log(max(values), base)
    low, high = low - (high - low) / 8, high + (high - low) / 8

    def place(at: float) -> float:
        return share(math.log(at, base) - low, high - low)

    powers = range(math.ceil(low), math.floor(high) + 1)
    marks = [float(base) ** power for power in powers[:: 1 + len(powers) // 6]]
    return Scale(place, [(place(at), write(at)) for at in marks], logarithmic=True)
