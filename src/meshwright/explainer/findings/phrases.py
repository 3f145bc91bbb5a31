"""Phrases that several findings use."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from meshwright.explainer.origins import Origin
from meshwright.model.source import Source

T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def names(paths: Iterable[str]) -> str:
    """ "`a`", "`a` and `b`", or "`a` and 7 others"."""
    distinct = [f"`{path}`" for path in dict.fromkeys(paths)]
    if len(distinct) > 2:
        return f"{distinct[0]} and {len(distinct) - 1} others"
    return " and ".join(distinct)


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def place(source: Source | None, beside: Source | None) -> str:
    """A line, without its file where that is the finding's own."""
    if source is None:
        return "an unknown line"
    return f"line {source.line}" if beside and beside.file == source.file else str(source)


def called_from(origins: Iterable[Origin]) -> tuple[str, ...]:
    """For a line in a helper, the line that calls it, where all the cases agree."""
    stacks = [origin.stack for origin in origins]
    callers = {next((s for s in stack[1:] if s != stack[0]), None) for stack in stacks}
    if len(callers) != 1 or None in callers:
        return ()
    return (f"reached from {place(callers.pop(), stacks[0][0])}",)
