"""Pickles in which JAX arrays keep every bit."""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from meshwright.distributed import arrays, stacks
from meshwright.distributed.errors import headline
from meshwright.model.errors import MeshwrightError


def dumps(helper: str, value: Any) -> bytes:
    stream = io.BytesIO()
    try:
        _Pickler(stream, helper).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise MeshwrightError(
            f"{helper}() cannot pickle its value: {headline(error)}",
            "send plain data, arrays, and classes or functions that every rank can import",
            stacks.call_site(sys._getframe()),
        ) from error
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, helper: str) -> None:
        super().__init__(stream, protocol=5)
        self._helper = helper

    def reducer_override(self, value: Any) -> Any:
        if not arrays.is_jax_array(value):
            return NotImplemented
        import jax

        arrays.require_local(self._helper, value)
        if arrays.is_key(value):
            with arrays.exactly():
                return _rebuild_key, (jax.random.key_data(value), jax.random.key_impl(value))
        return _rebuild_array, value.__reduce__()


def _rebuild_array(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    with arrays.exactly():
        return rebuild(*arguments)


def _rebuild_key(data: Any, impl: Any) -> Any:
    import jax

    with arrays.exactly():
        return jax.random.wrap_key_data(data, impl=impl)
