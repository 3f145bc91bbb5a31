"""A line of the user's program, and how to tell it from a library's."""

import functools
import linecache
import os
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_DEMO = _OURS + "demo" + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_ENGINE = frozenset({"jax", "jaxlib", "numpy"})
_FRAMEWORKS = frozenset({"flax", "optax", "equinox", "haiku", "chex", "jaxtyping", "einops"})

Owner = Literal["user", "installed", "framework", "engine", "meshwright"]


@dataclass(frozen=True, slots=True, order=True)
class Source:
    """A file and a line in it, counted from 1."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.line}"

    @property
    def text(self) -> str | None:
        """The line as it stands in the file now, or None where the file cannot be read."""
        try:
            return linecache.getline(self.file, self.line).rstrip() or None
        except UnicodeEncodeError:  # a saved path that this locale cannot spell
            return None


def short_path(file: str) -> str:
    """A path from the working folder, if the file is inside it."""
    return file.removeprefix(os.getcwd() + os.sep)


@functools.cache
def owner(file: str) -> Owner:
    """Whose code a file holds."""
    if file.startswith(_OURS):
        return "user" if file.startswith(_DEMO) else "meshwright"
    parts = PurePath(file).parts
    for folder in ("site-packages", "dist-packages"):
        if folder in parts[:-1]:
            package = parts[parts.index(folder) + 1]
            if package in _ENGINE:
                return "engine"
            return "framework" if package in _FRAMEWORKS else "installed"
    return "engine" if file.startswith((_STDLIB, "<frozen ")) else "user"


def user_frames(frames: Iterable[Source]) -> list[Source]:
    """The user's part of a call stack. Both stacks list the innermost frame first.

    Frames outside meshwright's own call only started the analysis, and are dropped. Where the
    whole program is an installed package, its frames stand in for the user's.
    """
    found: dict[Owner, list[Source]] = {}
    for frame in frames:
        whose = owner(frame.file)
        if whose == "meshwright" and found.keys() - {"engine"}:
            break
        if whose != "meshwright":
            found.setdefault(whose, []).append(frame)
    return found.get("user") or found.get("installed") or found.get("framework") or []
