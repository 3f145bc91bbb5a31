"""Stand in for one of JAX's private functions, without other threads noticing."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

_replacing = threading.RLock()


@contextmanager
def replaced_here(module: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace one of JAX's functions for a while, for this thread alone."""
    with _replacing:
        thread, usual = threading.get_ident(), getattr(module, name)

        def either(*args: Any, **kwargs: Any) -> Any:
            return (replacement if threading.get_ident() == thread else usual)(*args, **kwargs)

        with mock.patch.object(module, name, either):
            yield
