"""The user's line behind an equation, from the traceback that JAX keeps with it."""

import functools
from types import CodeType, FrameType
from typing import Any

from jax._src.lib import xla_client
from jax.extend.core import JaxprEqn

from meshwright.model.source import Source, owner, user_frames


def source_of(traceback: Any, caller: Source | None = None) -> Source | None:
    """The innermost line of the user's, or else `caller`: the line of the enclosing equation."""
    if traceback is None:
        return caller
    frames = []
    for code, offset in zip(*traceback.raw_frames(), strict=True):
        whose = owner(code.co_filename)
        if whose == "user":
            return _source(code, code.co_filename, offset)
        if whose in ("installed", "framework"):
            frames.append(_source(code, code.co_filename, offset))
        elif code.co_name.startswith("trace_to_jaxpr"):
            break  # further frames may belong to an earlier caller of a cached function
    if not frames or (caller and owner(caller.file) == "user"):
        return caller
    return user_frames(frames)[0]


def replayed_equation(frame: FrameType) -> Any:
    """The equation that this frame of JAX's is differentiating or batching, if it is."""
    if owner(frame.f_code.co_filename) != "engine" or "eqn" not in frame.f_code.co_varnames:
        return None
    eqn = frame.f_locals.get("eqn")
    return eqn if isinstance(eqn, JaxprEqn) else None


@functools.lru_cache(maxsize=2**16)
def _source(code: CodeType, file: str, offset: int) -> Source:
    # Code objects from different files can be equal, so `file` is part of the key.
    return Source(file, xla_client.Traceback.code_addr2line(code, offset))
