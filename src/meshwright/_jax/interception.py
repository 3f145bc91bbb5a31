"""Watch a script's calls of jitted functions."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Protocol
from unittest import mock

import jax
from jax._src import core, pjit

from meshwright._jax.stages import Program, definition, leaf_names
from meshwright.model.source import owner

_ONLY_ASKING = frozenset({"eval_shape", "jit_eval_shape", "make_jaxpr_f", "<module>"})


class Watcher(Protocol):
    def defined(self, fn: Any) -> None:
        """The script has jitted `fn`."""

    def called(self, program: Program, fed_back: bool) -> None:
        """The script is about to make a call. `fed_back`: on the results of its previous one."""


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Tell `watcher` of the user's own jitted functions, and of each outermost call of one."""
    infer, wrap, run = pjit._infer_params, pjit._cpp_pjit, pjit._run_python_pjit
    last_results: dict[int, list[Any]] = {}
    busy = False

    def on_jit(fun: Any, info: Any) -> Any:
        if not busy and _is_users(fun) and not _only_asking():
            watcher.defined(fun)
        return wrap(fun, info)

    def on_call(fun: Any, info: Any, args: Any, kwargs: Any) -> Any:
        nonlocal busy
        if not busy and _is_users_call(fun) and not _only_asking():
            busy = True
            try:
                earlier = {id(leaf) for leaf in last_results.get(id(fun), ())}
                fed_back = any(id(leaf) in earlier for leaf in jax.tree.leaves((args, kwargs)))
                watcher.called(Program(wrap(fun, info), args, kwargs, *_as_written(fun)), fed_back)
            finally:
                busy = False
        return infer(fun, info, args, kwargs)

    def on_run(params: Any, flat: Any, fun: Any, *rest: Any) -> Any:
        outcome = run(params, flat, fun, *rest)
        if _is_users_call(fun):
            last_results[id(fun)] = list(outcome[1])
        return outcome

    with mock.patch.multiple(
        pjit, _infer_params=on_call, _cpp_pjit=on_jit, _run_python_pjit=on_run
    ):
        yield


def _is_users_call(fun: Any) -> bool:
    return core.trace_state_clean() and (_is_users(fun) or _pmap_frame() is not None)


def _pmap_frame() -> FrameType | None:
    """`pmap` calls a jitted function of JAX's own making."""
    return next((f for f in _frames() if f.f_code.co_qualname == "pmap.<locals>.wrapped"), None)


def _is_users(fun: Any) -> bool:
    """`jnp` and frameworks jit functions of their own. Their wrappers lead back to the user's."""
    where = definition(fun)
    if where is None:
        return False
    if owner(where.file) == "framework":  # Equinox's wrapper takes only the function's name
        code = getattr(fun, "__code__", None)
        return code is None or code.co_name != fun.__name__ or fun.__name__ in ("init", "apply")
    return owner(where.file) in ("user", "installed")


def _frames() -> Iterator[FrameType]:
    """The frames between here and the user's code."""
    frame: FrameType | None = sys._getframe()
    while frame and owner(frame.f_code.co_filename) not in ("user", "installed"):
        yield frame
        frame = frame.f_back


def _only_asking() -> bool:
    """Whether the call is for shapes alone, or is part of importing a framework."""
    return any(frame.f_code.co_name in _ONLY_ASKING for frame in _frames())


def _as_written(fun: Any) -> tuple[dict[int, str], Any, tuple[Any, ...] | None]:
    """The user's own paths, function and arguments, from before a framework wrapped them."""
    if frame := _pmap_frame():
        local = frame.f_locals
        written = inspect.getclosurevars(local["infer_params"]).nonlocals["wrapped_fun"].f
        return leaf_names(written, local["args"], local["kwargs"]), written, local["args"]
    for frame in reversed(list(_frames())):
        local = frame.f_locals
        if owner(frame.f_code.co_filename) == "framework" and {"self", "args"} <= local.keys():
            written = local["self"] if hasattr(local["self"], "__wrapped__") else fun
            names = leaf_names(written, local["args"], local.get("kwargs", {}))
            return names, written, tuple(local["args"])
    return {}, None, None


def mesh_restorer() -> Callable[[], Any]:
    """Returns a function that re-enters the present mesh context."""
    mesh = jax.sharding.get_mesh()
    return ExitStack if mesh.empty else lambda: jax.set_mesh(mesh)
