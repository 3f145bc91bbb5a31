"""Where in the user's code an error arose."""

import traceback

from meshwright.model.source import Source, owner, user_frames


def raised_at(error: BaseException) -> Source | None:
    """The innermost line of the user's that was running.

    For an error in a derivative, that is in the forward call, which JAX gives as the cause.
    """
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return Source(error.filename, error.lineno)
    cause = error.__cause__
    before = cause if type(cause).__name__ == "JaxStackTraceBeforeTransformation" else None
    links = [link.__traceback__ for link in (error, before) if link is not None]
    steps = [step for link in links for step in traceback.walk_tb(link)]
    stack = (Source(frame.f_code.co_filename, line) for frame, line in reversed(steps))
    frames = user_frames(frame for frame in stack if owner(frame.file) != "meshwright")
    # Generated code, such as a dataclass's `__init__`, has no line to show.
    return min(frames, key=lambda frame: frame.file == "<string>", default=None)
