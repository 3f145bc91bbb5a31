"""How long a call waits for the other ranks."""

import contextlib
import contextvars
import math
import os
from collections.abc import Iterator
from typing import Any

from meshwright.model.errors import MeshwrightError

DEFAULT_SECONDS = 600.0
VARIABLE = "MESHWRIGHT_TIMEOUT"

_for_block: contextvars.ContextVar[float | None] = contextvars.ContextVar("timeout", default=None)
_for_job: float | None = None


@contextlib.contextmanager
def timeout(seconds: float) -> Iterator[None]:
    """Give the calls inside the block another timeout.

    ```python
    if distributed.is_master():
        build_the_data_set()
    with distributed.timeout(3600):
        distributed.barrier("data is ready")
    ```
    """
    token = _for_block.set(parse_seconds(seconds, "the timeout"))
    try:
        yield
    finally:
        _for_block.reset(token)


def set_job_timeout(seconds: float) -> None:
    global _for_job
    _for_job = parse_seconds(seconds, "the timeout")


def current_timeout() -> float:
    return (
        _for_block.get()
        or _for_job
        or parse_seconds(os.environ.get(VARIABLE) or DEFAULT_SECONDS, VARIABLE)
    )


def parse_seconds(value: Any, name: str) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds > 0:
        raise MeshwrightError(f"{name} is {value!r}", "give a positive number of seconds")
    return seconds
