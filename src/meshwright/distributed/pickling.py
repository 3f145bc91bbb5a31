"""Pickles in which JAX arrays keep every bit."""

import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from meshwright._jax.distributed import jax_imported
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


def dumps_tree(helper: str, value: Any) -> bytes:
    """Like `dumps`, but a structure that cannot be pickled is left for the receiver to supply."""
    try:
        return dumps(helper, (None, value))
    except MeshwrightError as error:
        if error.__cause__ is None or not jax_imported():
            raise
    paths, leaves, _ = _flatten(value)
    return dumps(helper, (paths, leaves))


def loads_tree(helper: str, data: bytes, like: Any) -> Any:
    paths, value = pickle.loads(data)
    if paths is None:
        return value
    own_paths, _, rebuild = _flatten(like)
    if like is None or own_paths != paths:
        raise MeshwrightError(
            f"{helper}() could send only the leaves of root's tree, whose structure cannot be "
            "pickled, and this rank's value does not have the same ones",
            "pass a tree of the same structure on every rank",
            stacks.call_site(sys._getframe()),
        )
    return rebuild(value)


def _flatten(tree: Any) -> tuple[list[str], list[Any], Callable[[Any], Any]]:
    import jax

    found, structure = jax.tree.flatten_with_path(tree)
    paths = [jax.tree_util.keystr(keys) for keys, _ in found]
    return paths, [leaf for _, leaf in found], functools.partial(jax.tree.unflatten, structure)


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
