"""Help with a name that the user may have misspelt."""

import difflib
from collections.abc import Callable, Iterable


def nearest(name: str, known: Iterable[str]) -> list[str]:
    """The few of `known` that are most like `name`, best first. There may be none."""
    return difflib.get_close_matches(name, known)


def did_you_mean(name: str, known: Iterable[str], write: Callable[[str], object] = str) -> str:
    """A question that offers the nearest of `known`, or "" if none is near."""
    close = nearest(name, known)
    return f"did you mean {write(close[0])}?" if close else ""
