"""`autoshard`: plan on the first call, for the devices that are there."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax

from meshwright._jax import stages, unplaced
from meshwright.hardware.target import target_of_kind
from meshwright.planner.api import options_of, plan_program
from meshwright.planner.devices import placed
from meshwright.planner.plan import Plan


def autoshard(fn: Callable[..., Any], **options: Any) -> "Autosharded":
    """`fn`, planned for all of JAX's devices when it first meets each shape of arguments.

        @mw.autoshard
        @jax.jit(donate_argnums=0)
        def step(state, batch): ...

    The arguments are moved to where the plan wants them. `options` are those of `mw.plan`. With
    several processes the search has no time limit, so that all of them find the same plan.
    """
    return Autosharded(fn, options)


class Autosharded:
    """`plan` is that of the latest call, or None before the first."""

    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.plan: Plan | None = None
        self._fn = fn if stages.is_staged(fn) else jax.jit(fn)
        self._options = options_of(**options)
        self._made: dict[Hashable, tuple[Plan, Any, Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = self._key(args, kwargs)
        if key not in self._made:
            self._made[key] = stages.with_program(self._fn, args, kwargs, self._make)
        self.plan, planned, shardings = self._made[key]
        # A framework updates its arguments in place, so it must get the originals.
        if stages.is_jit(planned):
            args = placed(args, shardings)
        return planned(*args, **kwargs)

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """What a trace depends on. A framework may take any leaf but an array for static."""
        call = args, kwargs
        if not stages.is_jit(self._fn):
            leaves, tree = jax.tree.flatten(call)
            return tree, *(_type(leaf) if hasattr(leaf, "dtype") else leaf for leaf in leaves)
        traced = unplaced.dynamic(stages.Program(self._fn, *call))
        static = [arg for arg, kept in zip(args, traced[0], strict=True) if kept is None]
        static += [kwargs[name] for name, kept in sorted(traced[1].items()) if kept is None]
        leaves, tree = jax.tree.flatten(traced)
        return tree, *static, *map(_type, leaves)

    def _make(self, call: stages.Program) -> tuple[Plan, Any, Any]:
        options = self._options
        mesh = options.mesh if isinstance(options.mesh, jax.sharding.Mesh) else None
        if options.target is None and mesh is None:
            attached = target_of_kind(jax.devices()[0].device_kind, jax.device_count())
            options = dataclasses.replace(options, target=attached)
        if jax.process_count() > 1:
            options = dataclasses.replace(options, time_limit=math.inf)
        plan = plan_program(call, options)
        for finding in plan.findings:
            if finding.severity != "note":
                where = f"{finding.source}: " if finding.source else ""
                warnings.warn(f"{where}{finding.message}\nfix: {finding.fix}", stacklevel=4)
        return plan, plan.jit(self._fn, mesh), plan.shardings(mesh)


def _type(leaf: Any) -> Hashable:
    aval = jax.typeof(leaf)
    return aval.shape, aval.dtype
