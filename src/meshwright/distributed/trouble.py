"""Why a job cannot go on, and the report that every rank shows for it."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from meshwright.distributed.errors import group_ranks, name_ranks

_STALL_FIX = (
    "fix: if the wait is expected, put `with distributed.timeout(SECONDS):` around the call, or "
    "raise the job's timeout"
)


class Position(NamedTuple):
    """How many calls a rank has begun, what it is doing, and its stack."""

    calls: int
    doing: str
    stack: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Trouble:
    """Why the job cannot go on. `absent` is a rank that cannot answer.

    For a stall the culprit is not yet known: `cause` then holds the call and how long it waited,
    and `stalled_call` its number.
    """

    cause: str
    fix: str = ""
    absent: int | None = None
    stalled_call: int | None = None


def stall(label: str, seconds: float, calls: int) -> Trouble:
    return Trouble(f"{label} timed out after {seconds:g} s", _STALL_FIX, stalled_call=calls)


def say(text: str) -> None:
    """A dying rank's last words. They bypass `sys.stderr`, which may be replaced or locked."""
    os.write(2, f"meshwright: {text}\n".encode(errors="replace"))


def describe(trouble: Trouble, positions: dict[int, Position], size: int) -> str:
    silent = [rank for rank in range(size) if rank not in positions and rank != trouble.absent]
    cause = trouble.cause
    if trouble.stalled_call is not None:
        late = [rank for rank, at in positions.items() if at.calls < trouble.stalled_call]
        blame = [f"{name_ranks(late)} did not reach it"] if late else []
        blame += [f"{name_ranks(silent)} did not answer"] if silent else []
        cause += f": {' and '.join(blame)}" if blame else ""
    lines = [cause]
    places = {rank: (at.doing, at.stack) for rank, at in positions.items()}
    for (doing, stack), ranks in group_ranks(places).items():
        lines += [f"  {name_ranks(ranks)}: {doing}", *(f"    {frame}" for frame in stack)]
    if silent:
        lines.append(f"  {name_ranks(silent)}: no answer (dead, stopped, or holding the GIL)")
    return "\n".join([*lines, trouble.fix] if trouble.fix else lines)
