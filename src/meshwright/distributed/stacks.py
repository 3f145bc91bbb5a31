"""Where a rank is, in the user's own lines."""

import traceback
from collections.abc import Iterable
from types import FrameType

from meshwright.distributed.errors import headline
from meshwright.model.source import Source, owner
from meshwright.model.tracebacks import raised_at

_DEEPEST = 8


def _is_users(file: str) -> bool:
    return owner(file) not in ("meshwright", "engine")


def call_site(frame: FrameType | None) -> Source | None:
    """The innermost line that is not ours, JAX's or Python's."""
    while frame is not None and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Source(frame.f_code.co_filename, frame.f_lineno)


def format_frames(frames: Iterable[traceback.FrameSummary]) -> tuple[str, ...]:
    """The user's innermost frames, a line each, outermost first."""
    return tuple(
        f"{Source(frame.filename, frame.lineno or 0)} in {frame.name}"
        + (f": {frame.line}" if frame.line else "")
        for frame in frames
        if _is_users(frame.filename)
    )[-_DEEPEST:]


def is_failure(error: BaseException) -> bool:
    return not (isinstance(error, SystemExit) and error.code in (None, 0))


def describe_failure(rank: int, error: BaseException) -> str:
    """How a rank ended, in one line."""
    at = f" at {source}" if (source := raised_at(error)) else ""
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) else f"1 ({error.code})"
        return f"rank {rank} exited with status {status}{at}"
    if isinstance(error, KeyboardInterrupt):
        return f"rank {rank} was interrupted{at}"
    kind, colon, message = headline(error).partition(": ")
    return f"rank {rank} raised {kind}{at}{colon}{message}"
