"""The user's line behind an equation, from the traceback that JAX keeps with it."""

import functools
from types import CodeType, FrameType
from typing import Any

from jax._src.core import JaxprEqn
from jax._src.lib import xla_client

from meshwright.model.source import Source, owner

#: An instruction: a code object and an offset in it.
Position = tuple[CodeType, int]


def _innermost(traceback: Any) -> Position | None:
    """The user's innermost frame; or else an installed package's, or a framework's."""
    others: dict[str, Position] = {}
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        whose = owner(code.co_filename)
        if whose == "user":
            return code, offset
        if whose == "engine" and code.co_name.startswith("trace_to_jaxpr"):
            break  # further frames may belong to an earlier caller of a cached function
        others.setdefault(whose, (code, offset))
    return others.get("installed") or others.get("framework")


def source_of(traceback: Any, caller: Source | None) -> Source | None:
    """The line behind an equation. `caller` is that of the equation around it."""
    found = _innermost(traceback)
    if found is None or (caller and owner(found[0].co_filename) != "user" == owner(caller.file)):
        return caller
    return line_at(*found)


def position_of(traceback: Any) -> Position | None:
    """The instruction that made an equation, unless it is in JAX or a framework."""
    found = _innermost(traceback)
    return found if found and owner(found[0].co_filename) != "framework" else None


def line_at(code: CodeType, offset: int) -> Source:
    return _source(code, code.co_filename, offset)


def replayed_position(frame: FrameType) -> Position | None:
    """If this frame of JAX's is differentiating or batching an equation, where that was made."""
    if owner(frame.f_code.co_filename) != "engine" or "eqn" not in frame.f_code.co_varnames:
        return None
    eqn = frame.f_locals.get("eqn")
    return position_of(eqn.source_info.traceback) if isinstance(eqn, JaxprEqn) else None


@functools.lru_cache(maxsize=2**16)
def _source(code: CodeType, file: str, offset: int) -> Source:
    # Code objects from different files can be equal, so `file` is part of the key.
    return Source(file, xla_client.Traceback.code_addr2line(code, offset))
