"""Mend the errors that belong to loops, branches, `vmap`, `shard_map` and constraints."""

import ast
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, get_abstract_mesh
from jax.tree_util import SequenceKey, keystr

from meshwright._jax import hooks
from meshwright._jax.jaxprs import type_name
from meshwright.checker.agreement import (
    Results,
    cast_to,
    common_type,
    joined,
    newly_varying,
    same_mesh,
    same_type,
)
from meshwright.checker.edits import Edit, Span
from meshwright.checker.faults import Fault
from meshwright.checker.ledger import charge, resharded, rewrite, type_text
from meshwright.checker.options import layout_in_type, sharding_on
from meshwright.checker.repair import CallRepairs
from meshwright.checker.site import Site
from meshwright.graph.flatten import type_of
from meshwright.model.layout import (
    Axes,
    axes_in,
    fitted,
    format_axes,
    format_spec,
    layout_of,
    only,
)
from meshwright.rules.resharding import reshard

#: A carry's type may change another's, so a loop is traced again this many times at most.
_ROUNDS = 4

#: Runs a loop from an initial carry, passing each new carry through a function.
Attempt = Callable[[Any, Callable[[Any], Any]], Any]


class _Body(NamedTuple):
    """A loop's function, where the carry is in what it returns, and how often it runs."""

    function: Any
    carry_path: tuple[Any, ...]
    trips: int | None


class Tracing(CallRepairs):
    """The whole handler for one trace. Each method stands in for JAX's function `run`."""

    def constraint(self, run: Any, /, x: Any, shardings: Any) -> Any:
        try:
            return run(x, shardings)
        except (ValueError, AssertionError) as error:
            if "Explicit" not in str(error) and "Auto axes" not in str(error):
                raise
        site, (leaves, tree) = self.ledger.site(), jax.tree.flatten(x)
        message = "with_sharding_constraint cannot move an array along Explicit axes"
        fault = self.ledger.record(site, "constraint-on-explicit", message, [])
        wanted = jax.tree.leaves(jax.tree.broadcast(shardings, x))
        plain, moved = True, []
        for leaf, asked in zip(leaves, wanted, strict=True):
            mesh = self.retyped(getattr(asked, "mesh", get_abstract_mesh())).abstract_mesh
            spec, aval = getattr(asked, "spec", asked), jax.typeof(leaf)
            written = layout_of(spec, aval.ndim)
            loose = [part is PartitionSpec.UNCONSTRAINED for part in spec.partitions]
            kept = only(layout_in_type(leaf), set(mesh.axis_names) - set(axes_in(written)))
            layout = tuple(
                kept[d] if loose[d : d + 1] == [True] else written[d] for d in range(aval.ndim)
            )
            layout = fitted(only(layout, mesh.explicit_axes), aval.shape, mesh.shape)
            plain &= layout == written and not any(loose)
            fault.details[:] = [f"the operand is {type_text(leaf)}, and the constraint is {spec}"]
            charge(fault, aval, layout, mesh)
            moved.append(jax.reshard(leaf, sharding_on(mesh, layout)))
        node, text = site.node, site.text
        if plain and text and isinstance(node, ast.Call) and not site.between and not node.keywords:
            fault.edits.append(Edit(text.span(node.func), ("jax.reshard",)))
        else:
            specs = ", ".join(dict.fromkeys(format_spec(layout_in_type(leaf)) for leaf in moved))
            fault.advice.append(f"write `jax.reshard(..., {specs})` for the constraint")
        return jax.tree.unflatten(tree, moved)

    def map(self, run: Any, /, f: Any, xs: Any, **kwargs: Any) -> Any:
        split = [x for x in jax.tree.leaves(xs) if _leading_axes(x)]
        if not split or kwargs.get("batch_size") is not None:
            return run(f, xs, **kwargs)
        site = self.ledger.site()
        fault = self.loop_over_shards(site, "lax.map", split[0])
        node, text = site.node, site.text
        if text and isinstance(node, ast.Call) and len(node.args) == 2 and not site.between:
            function, data = map(text.span, node.args)
            parts: tuple[str | Span, ...] = "jax.vmap(", function, ")(", data, ")"
            fault.edits.append(Edit(text.span(node), parts))
        else:
            fault.advice.append("use `jax.vmap(f)(xs)`, which lets each device map its own rows")
        return jax.vmap(f)(xs)

    def loop_over_shards(self, site: Site, name: str, x: Any) -> Fault:
        message = (
            f"{name} steps along a dimension that is split over {format_axes(_leading_axes(x))}"
        )
        return self.ledger.record(
            site, "loop-over-shards", message, [f"it steps through {type_text(x)}"]
        )

    def scan(
        self, run: Any, /, f: Any, init: Any, xs: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        pairs, tree = jax.tree.flatten_with_path(xs)
        leaves = [leaf for _, leaf in pairs]
        if split := [index for index, leaf in enumerate(leaves) if _leading_axes(leaf)]:
            site = self.ledger.site()
            fault = self.loop_over_shards(site, "scan", leaves[split[0]])
            nodes = site.nodes_of(leaves)
            fault.details.append(
                "the fix has every device do every step. Independent steps are better as jax.vmap, "
                "and microbatches are better split along their own batch dimension"
            )
            for index in split:
                x, name = leaves[index], f"`xs{keystr(pairs[index][0])}`"
                to = sharding_on(jax.typeof(x).sharding.mesh, ((), *layout_in_type(x)[1:]))
                leaves[index] = resharded(fault, site, nodes[index], name, x, to)
            xs = jax.tree.unflatten(tree, leaves)
        if not callable(f):
            return run(f, init, xs, *args, **kwargs)

        length = kwargs.get("length", args[0] if args else None)
        trips = next((np.shape(leaf)[0] for leaf in leaves if np.ndim(leaf)), length)

        def attempt(start: Any, finish: Callable[[Any], Any]) -> Any:
            def body(carry: Any, x: Any) -> Any:
                out = f(carry, x)
                paired = isinstance(out, tuple | list) and len(out) == 2
                return (finish(out[0]), out[1]) if paired else out

            return run(self.ledger.looping(body, trips), start, xs, *args, **kwargs)

        return self.loop(init, attempt, _Body(f, (SequenceKey(0),), trips))

    def while_loop(self, run: Any, /, cond_fun: Any, body_fun: Any, init_val: Any) -> Any:
        def attempt(start: Any, finish: Callable[[Any], Any]) -> Any:
            return run(cond_fun, self.ledger.looping(lambda c: finish(body_fun(c)), None), start)

        return self.loop(init_val, attempt, _Body(body_fun, (), None))

    def loop(self, init: Any, attempt: Attempt, body: _Body) -> Any:
        """Trace a loop. Where fixes in its body change a carry's type, others may keep it."""
        before, outer = len(self.ledger.faults), self.wanted
        result, changed = self.settle(init, attempt, body)
        settled = self.ledger.faults[before:]
        if not changed or len(settled) == 1:
            return result
        del self.ledger.faults[before:]
        self.wanted = outer | {aval.shape: type_of(aval).layout for aval in changed}
        try:
            with contextlib.suppress(TypeError), hooks.fresh_caches():
                other = attempt(init, lambda carry: carry)
                if len(self.ledger.faults) - before < len(settled):
                    return other
        finally:
            self.wanted = outer
        self.ledger.faults[before:] = settled
        return result

    def settle(self, init: Any, attempt: Attempt, body: _Body) -> tuple[Any, list[Any]]:
        """Find types that a loop's body keeps. Also returns the initial types that changed.

        The initial value takes on the type that the body returns, which is paid for once. Where
        that never settles, the body's result is cast back on every trip.
        """
        pairs, tree = jax.tree.flatten_with_path(init)
        given = [leaf for _, leaf in pairs]
        first = [jax.typeof(x) for x in given]
        carried, seen = list(first), Results()
        returned: dict[int, Any] = {}
        before, original = len(self.ledger.faults), None
        for round_ in range(_ROUNDS + 2):
            seen.casts = returned
            try:
                with hooks.fresh_caches() if round_ else contextlib.nullcontext():
                    result = attempt(
                        jax.tree.unflatten(tree, map(cast_to, given, carried)), seen.pass_on
                    )
                break
            except TypeError:
                wrong = seen.differences(carried)
                if not wrong or round_ > _ROUNDS:
                    raise
            original = original or (wrong[0], seen.avals[wrong[0]])
            del self.ledger.faults[before:]  # they were met with types that the carry will not have
            for index in wrong:
                out = seen.avals[index]
                if round_ >= _ROUNDS - 1:
                    returned[index] = carried[index] = joined(first[index], [out])
                else:
                    carried[index] = joined(out, [carried[index]])
                    if not same_type(out, carried[index]):
                        returned[index] = carried[index]
        if original is None:
            return result, []
        site, names = self.ledger.site(), [f"carry{keystr(path)}" for path, _ in pairs]
        index, out = original
        nodes = site.nodes_of(given)
        start = f", which starts as {code}," if (code := site.code(nodes[index])) else ""
        which = f"carry{start}" if start else f"`{names[index]}`"
        message = f"the loop's {which} changes type from one trip to the next"
        detail = f"it is {type_name(first[index])} at first, and the body returns {type_name(out)}"
        fault = self.ledger.record(site, "carry-mismatch", message, [detail])
        if any(type_of(seen.avals[i]).layout != type_of(carried[i]).layout for i in returned):
            fault.trips = fault.trips and body.trips and fault.trips * body.trips
        for index, node in enumerate(nodes):
            name = f"the initial `{names[index]}`"
            self.prescribe_cast(fault, site, node, name, first[index], carried[index])
            name = f"the `{names[index]}` that the body returns"
            node = site.returned_by(body.function, body.carry_path + pairs[index][0])
            self.prescribe_cast(fault, site, node, name, seen.avals[index], carried[index])
        return result, [
            old for old, new in zip(first, carried, strict=True) if not same_type(old, new)
        ]

    def branches(self, run: Any, branches: dict[str, Any]) -> Any:
        if not all(map(callable, branches.values())):
            return run(list(branches.values()))
        seen, before = [Results() for _ in branches], len(self.ledger.faults)

        def attempt() -> Any:
            return run([each.after(f) for each, f in zip(seen, branches.values(), strict=True)])

        try:
            return attempt()
        except TypeError:
            wrong = sorted({index for each in seen for index in each.differences(seen[0].avals)})
            if not wrong:
                raise
        targets = {index: common_type([each.avals[index] for each in seen]) for index in wrong}
        for each in seen:
            each.casts = targets
        del self.ledger.faults[before:]
        with hooks.fresh_caches():
            result = attempt()
        site = self.ledger.site()
        types = (
            f"{name} returns {type_name(each.avals[wrong[0]])}"
            for name, each in zip(branches, seen, strict=True)
        )
        message = "the branches return different types"
        fault = self.ledger.record(site, "branch-mismatch", message, [", ".join(types)])
        for (name, function), each in zip(branches.items(), seen, strict=True):
            for index, target in targets.items():
                what = f"the `result{keystr(each.paths[index])}` of {name}"
                node = site.returned_by(function, each.paths[index])
                self.prescribe_cast(fault, site, node, what, each.avals[index], target)
        return result

    def prescribe_cast(
        self, fault: Fault, site: Site, node: Any, name: str, have: Any, want: Any
    ) -> None:
        if same_type(have, want):
            return
        if (layout := type_of(want).layout) != type_of(have).layout:
            rewrite(fault, site, node, name, "jax.reshard", f", {format_spec(layout)}")
            charge(fault, have, layout, want.sharding.mesh)
        elif not same_mesh(have, want):
            rewrite(fault, site, node, name, "mw.mesh_cast", "")
        if axes := newly_varying(have, want):
            rewrite(fault, site, node, name, "jax.lax.pcast", f", {axes!r}, to='varying'")

    def vmap(self, operands: list[Any], in_axes: Sequence[Any]) -> None:
        """Split every mapped dimension as the largest split one is."""
        layouts = list(map(layout_in_type, operands))
        split = [i for i, dim in enumerate(in_axes) if dim is not None and layouts[i][dim]]
        leader = max(split, key=lambda i: math.prod(operands[i].shape))
        axes, mesh = layouts[leader][in_axes[leader]], jax.typeof(operands[leader]).sharding.mesh
        site = self.ledger.site()
        types = (f"{type_text(x)} along {dim}" for x, dim in zip(operands, in_axes, strict=True))
        fault = self.ledger.record(
            site,
            "vmap-mismatch",
            f"vmap needs {format_axes(axes)} on every mapped dimension, and on no other",
            [f"it maps {', '.join(dict.fromkeys(types))}"],
        )
        for index, node in enumerate(site.nodes_of(operands)):
            layout = list(only(layouts[index], set(mesh.axis_names) - set(axes)))
            if in_axes[index] is not None:
                layout[in_axes[index]] = axes
            if tuple(layout) != layouts[index]:
                x, to = operands[index], sharding_on(mesh, tuple(layout))
                name = f"the argument of type {type_text(x)}"
                operands[index] = resharded(fault, site, node, name, x, to)

    def manual_inputs(self, operands: list[Any], wanted: dict[int, NamedSharding]) -> None:
        site = self.ledger.site()
        nodes = site.nodes_of(operands)
        pairs = (f"{type_text(operands[i])} is passed for {to.spec}" for i, to in wanted.items())
        message = "shard_map's in_specs differ from the types of its arguments"
        fault = self.ledger.record(
            site, "in-specs-mismatch", message, [", ".join(dict.fromkeys(pairs))]
        )
        for index, to in wanted.items():
            x = operands[index]
            name = f"the argument of type {type_text(x)}"
            operands[index] = resharded(fault, site, nodes[index], name, x, to)

    def manual_outputs(self, specs: Sequence[Any], avals: Sequence[Any]) -> None:
        site = self.ledger.site()
        for index, (spec, aval) in enumerate(zip(specs, avals, strict=True)):
            mesh, array = aval.sharding.mesh, type_of(aval)
            named = {*axes_in(layout_of(spec, aval.ndim)), *spec.unreduced, *spec.reduced}
            axes = tuple(a for a in mesh.manual_axes if a in aval.manual_axis_type.varying - named)
            if axes:
                message = f"result {index} differs along {format_axes(axes)}, which out_specs omits"
                details = [f"it is {type_name(aval)}, and its spec is {spec}"]
                fault = self.ledger.record(site, "out-specs-mismatch", message, details)
                fault.moves = reshard(array, array.layout, array.layout, mesh.shape, partial=axes)
                fault.advice.append(
                    f"return `jax.lax.psum(..., {axes!r})` (or pmean) as result {index}, or name "
                    f"{format_axes(axes)} in its spec to keep every device's block"
                )


def _leading_axes(x: Any) -> Axes:
    return layout_in_type(x)[0] if isinstance(x, jax.Array) and x.ndim else ()
