"""The error of a call that other ranks make impossible, and the words that messages share."""

import itertools
import signal
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T", bound=Hashable)

_MOST_PATHS = 10


class DistributedError(RuntimeError):
    """A rank failed, stalled, left or made a different call. The first line says which."""

    __module__ = "meshwright.distributed"


def name_ranks(ranks: Iterable[int]) -> str:
    """`[0, 2, 3, 4]` as "ranks 0, 2-4"."""
    ordered = sorted(ranks)
    parts: list[str] = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(parts)}"


def group_ranks(by_rank: Mapping[int, T]) -> dict[T, list[int]]:
    """The ranks that hold each value, in the order of their lowest rank."""
    groups: dict[T, list[int]] = {}
    for rank in sorted(by_rank):
        groups.setdefault(by_rank[rank], []).append(rank)
    return groups


def odd_ones_out(values: Iterable[Hashable]) -> str:
    """Set the other ranks against the largest group that agrees: "rank 1 differs from rank 0"."""
    groups = list(group_ranks(dict(enumerate(values))).values())
    usual = max(groups, key=len)
    odd = [rank for group in groups if group is not usual for rank in group]
    return f"{name_ranks(odd)} differ{'s' * (len(odd) == 1)} from {name_ranks(usual)}"


def differences(tables: list[dict[str, str]]) -> list[str]:
    """A line for each path at which the ranks' tables disagree."""
    lines = []
    for path in dict.fromkeys(itertools.chain(*tables)):
        groups = group_ranks({r: table.get(path, "nothing") for r, table in enumerate(tables)})
        if len(groups) > 1:
            sides = (f"{entry} on {name_ranks(ranks)}" for entry, ranks in groups.items())
            lines.append(f"  {path}: {'; '.join(sides)}")
    if len(lines) > _MOST_PATHS:
        lines[_MOST_PATHS:] = [f"  and {len(lines) - _MOST_PATHS} more"]
    return lines


def headline(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    first = str(error).strip().partition("\n")[0][:300]
    return type(error).__name__ + (f": {first}" if first else "")


def describe_exit(status: int) -> str:
    """A child's return code in words."""
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
