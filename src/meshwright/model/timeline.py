"""Memory in use from the start of a call to its end."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.model.source import Source

_MOST_MOMENTS = 200


@dataclass(frozen=True, slots=True)
class Moment:
    """The temporaries that are alive at one step of the schedule, and the line that then runs."""

    temporary_bytes: int
    source: Source | None


def fullest_steps(levels: Sequence[int]) -> list[int]:
    """Cut a schedule into few equal stretches, and give the fullest step of each."""
    count = min(len(levels), _MOST_MOMENTS)
    cuts = [len(levels) * n // count for n in range(count + 1)] if count else []
    return [max(range(*stretch), key=levels.__getitem__) for stretch in itertools.pairwise(cuts)]
