"""Mend a failed call with its cheapest fix, and record what the user would write."""

import contextlib
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, get_abstract_mesh

from meshwright._jax import hooks
from meshwright._jax.calls import KEEP, Call, is_array, trial
from meshwright._jax.jaxprs import type_name
from meshwright.checker.faults import Fault, gist
from meshwright.checker.options import Option, layout_in_type, options, sharding_on
from meshwright.checker.site import Site, find_site, on_return
from meshwright.graph.flatten import type_of
from meshwright.mesh.construction import describe
from meshwright.model.layout import Layout, axes_in, fitted, format_spec, layout_of, only
from meshwright.model.source import Source
from meshwright.rules.resharding import reshard

_PRODUCT = "ambiguous-product", "leaves open how its result is sharded"
_INDEXING = "ambiguous-indexing", "indexes across shards, so its result's sharding must be given"
_UNEVEN = "uneven-result", "makes a split dimension a size that its axes do not divide"
_WHOLE = "split-dimension", "needs a dimension whole that is split"
_MISMATCH = "mismatched-operands", "has operands whose shardings do not go together"
_DIAGNOSES = {
    name: diagnosis
    for names, diagnosis in {
        "dot_general conv_general_dilated ragged_dot_general": _PRODUCT,
        "gather scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max": _INDEXING,
        "reshape": ("ambiguous-reshape", "cannot keep the operand's split in the new shape"),
        "slice dynamic_slice pad split reduce_window_sum reduce_window_max": _UNEVEN,
        "reduce_window_min reduce_window": _UNEVEN,
        "sort top_k approx_top_k cumsum cumprod cummax cummin cumlogsumexp tile unstack": _WHOLE,
        "cholesky lu qr eigh eig svd schur hessenberg triangular_solve tridiagonal": _WHOLE,
    }.items()
    for name in names.split()
}


def type_text(x: Any) -> str:
    return type_name(jax.typeof(x))


def spec_tree(value: Any) -> str:
    """The shardings in the types of a pytree, as code."""
    specs = jax.tree.map(lambda x: _Code(format_spec(layout_in_type(x))), value)
    leaves = jax.tree.leaves(specs)
    return repr(leaves[0] if len(set(leaves)) == 1 else specs)


class _Code(str):
    __repr__ = str.__str__


class Repairs:
    """Mends single calls and specs. With `as_explicit`, Auto meshes stand for Explicit ones.

    `home` is the arguments' mesh. Sites are looked for inside `base`, and else are at `defined_at`.
    """

    def __init__(
        self, base: FrameType, defined_at: Source | None, home: Any, as_explicit: bool
    ) -> None:
        self.base, self.defined_at, self.as_explicit = base, defined_at, as_explicit
        self.home = home and self.retyped(home).abstract_mesh
        self.faults: list[Fault] = []
        #: The layouts that the carries of enclosing loops have, by shape, where fixes must keep them.
        self.wanted: dict[tuple[int, ...], Layout] = {}
        self.trying = False
        self.watched: tuple[FrameType, list[Fault]] | None = None

    def site(self) -> Site:
        return find_site(self.base, self.defined_at)

    def retyped(self, mesh: Any) -> Any:
        if not self.as_explicit or not mesh.auto_axes:
            return mesh
        current = get_abstract_mesh()
        if current.auto_axes and current.shape_tuple == mesh.shape_tuple:
            return mesh  # inside auto_axes
        return as_explicit(mesh)

    def record(self, site: Site, code: str, message: str, details: Iterable[str]) -> Fault:
        place = site.text.span(site.node) if site.text and site.node else None
        self.faults.append(Fault(code, site.source, message, list(details), place=place))
        return self.faults[-1]

    def rewrite(
        self, fault: Fault, site: Site, node: Any, name: str, function: str, arguments: str
    ) -> None:
        """Have the user pass a value through `function`: in the text, if `node` is where it is."""
        if site.text and node is not None:
            fault.edits.append(site.text.wrap(node, f"{function}(", f"{arguments})"))
        else:
            fault.advice.append(f"pass {name} through `{function}(...{arguments})`")

    def move(
        self, fault: Fault, site: Site, node: Any, name: str, x: Any, to: NamedSharding
    ) -> Any:
        """Reshard `x`, and add the code and the cost of that to `fault`."""
        layout = layout_of(to.spec, jax.typeof(x).ndim)
        self.rewrite(fault, site, node, name, "jax.reshard", f", {format_spec(layout)}")
        self.charge(fault, jax.typeof(x), layout, to.mesh)
        return jax.reshard(x, to)

    def charge(self, fault: Fault, aval: Any, layout: Layout, mesh: Any) -> None:
        array = type_of(aval)
        moves = reshard(array, array.layout, layout, mesh.shape, partial=array.unreduced)
        fault.moves = None if fault.moves is None else [*fault.moves, *moves]

    def spec(self, run: Any, /, sharding: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for JAX's check of an `out_sharding` or of `reshard`'s argument."""
        if isinstance(sharding, NamedSharding):
            sharding = sharding.update(mesh=self.retyped(sharding.mesh))
        try:
            return run(sharding, *args, **kwargs)
        except Exception as error:
            current, bare = get_abstract_mesh(), isinstance(sharding, PartitionSpec)
            mesh = current if not current.empty else self.home if bare else None
            mesh = mesh or getattr(sharding, "mesh", None)
            if mesh is None or not (bare or isinstance(sharding, NamedSharding)) or self.trying:
                raise
            spec = sharding if bare else sharding.spec
            asked = layout_of(spec, len(spec.partitions))
            kept = fitted(only(asked, mesh.explicit_axes), [0] * len(asked), mesh.shape)
            self.blame_spec(sharding, asked, kept, mesh, error)
            return sharding_on(mesh.abstract_mesh, kept)

    def blame_spec(
        self, sharding: Any, asked: Layout, kept: Layout, mesh: Any, error: Exception
    ) -> None:
        site, used, spec = self.site(), axes_in(asked), format_spec(asked)
        fix = f"write {format_spec(kept)} for {spec}"
        if (
            isinstance(sharding, NamedSharding)
            and sharding.mesh.abstract_mesh != mesh.abstract_mesh
        ):
            code = "other-mesh"
            message = f"this sharding is on {describe(sharding.mesh)}, not the current mesh"
            fix = f"write the bare spec {format_spec(kept)}, which means {describe(mesh)}"
        elif repeated := [axis for axis in used if used.count(axis) > 1]:
            code, message = "repeated-axis", f"{spec} uses the axis {repeated[0]!r} twice"
        elif stray := [axis for axis in used if axis not in mesh.explicit_axes]:
            code = "untyped-axis"
            message = f"{spec} names {stray[0]!r}, which is no Explicit axis of {describe(mesh)}"
            if stray[0] in mesh.auto_axes:
                fix += ", and place Auto axes with jax.lax.with_sharding_constraint"
        elif get_abstract_mesh().empty:
            if any(fault.code == "no-current-mesh" for fault in self.faults):
                return
            code, message = "no-current-mesh", f"{spec} needs a current mesh, and there is none"
            fix = f"call the function under mw.use_mesh(mesh), or write NamedSharding(mesh, {spec})"
        else:
            raise error
        self.record(site, code, message, [f"the mesh is {describe(mesh)}"]).advice.append(fix)

    def failed(self, call: Call, error: Exception) -> Any:
        """The result of `call` with its cheapest fix. Raises `error` if sharding is not the cause."""
        meshes = [m for x in call.operands if not (m := jax.typeof(x).sharding.mesh).empty]
        if isinstance(call.asked, NamedSharding):
            meshes.append(call.asked.mesh.abstract_mesh)
        mesh = get_abstract_mesh()
        if mesh.empty:
            mesh = next((m for m in meshes if m.explicit_axes), meshes[0] if meshes else mesh)
        if mesh.empty:
            raise error
        site, operands, before = self.site(), call.operands, len(self.faults)
        nodes = [None] * len(operands) if site.between else site.nodes_of(operands)
        if any(other != mesh for other in meshes):
            operands = [self.onto(mesh, site, *pair) for pair in zip(nodes, operands, strict=True)]
            call = Call(call.name, operands, call.run, call.takes_sharding, call.asked)
            with contextlib.suppress(Exception):
                return call.run(operands, KEEP)
        self.trying = True
        try:
            for mend in (self.mend_spec, self.mend_types) if mesh.explicit_axes else ():
                if mended := mend(call, mesh, site, nodes, error):
                    return mended[0]
        finally:
            self.trying = False
        del self.faults[before:]
        raise error

    def onto(self, mesh: AbstractMesh, site: Site, node: Any, x: Any) -> Any:
        """`x` on the mesh of its context."""
        aval = jax.typeof(x)
        own = aval.sharding.mesh
        if own.empty or own == mesh:
            return x
        layout = fitted(only(layout_in_type(x), mesh.explicit_axes), aval.shape, mesh.shape)
        if self.retyped(own) == mesh:
            if not isinstance(x, jax.core.Tracer):  # a constant, whose layout is known
                layout = layout_of(x.sharding.spec, aval.ndim)
            return jax.reshard(x, sharding_on(mesh, layout))
        name = site.code(node) or type_text(x)
        message = f"{name} is on the mesh {describe(own)}, but is used on {describe(mesh)}"
        fault = self.record(site, "other-mesh", message, [f"its type is {type_text(x)}"])
        if own.manual_axes != mesh.manual_axes:
            fault.advice.append("pass it to shard_map as an argument, with an entry in in_specs")
        elif own.shape_tuple == mesh.shape_tuple:
            target = ", mesh" if get_abstract_mesh().empty else ""
            self.rewrite(fault, site, node, name, "mw.mesh_cast", target)
        else:
            fault.moves = None
            fault.advice.append(
                f"move it before the call: jax.device_put(..., NamedSharding(mesh, {format_spec(layout)}))"
            )
        return jax.reshard(x, sharding_on(mesh, layout))

    def mend_spec(
        self, call: Call, mesh: AbstractMesh, site: Site, nodes: Sequence[Any], error: Exception
    ) -> tuple[Any] | None:
        """Take out of the call's own spec the axes that do not divide its result."""
        spec = getattr(call.asked, "spec", call.asked)
        if not isinstance(spec, PartitionSpec):
            return None
        asked = layout_of(spec, len(spec.partitions))
        try:
            unsplit = trial(lambda *xs: call.run(xs, sharding_on(mesh, ())), call.operands)
            (aval,) = unsplit.jaxpr.out_avals
            kept = fitted(layout_of(spec, aval.ndim), aval.shape, mesh.shape)
            result = call.run(call.operands, sharding_on(mesh, kept))
        except Exception:
            return None
        lost = [axis for axis in axes_in(asked) if axis not in axes_in(kept)]
        why = (
            f"{lost[0]!r}, of size {mesh.shape[lost[0]]}, does not divide"
            if lost
            else "is too long for"
        )
        message = f"in {format_spec(asked)}, {why} its dimension of {type_name(aval)}"
        if len(asked) > aval.ndim:
            message = f"{format_spec(asked)} has more entries than {type_name(aval)} has dimensions"
        fault = self.record(
            site, "indivisible-axis", message, [self.operand_types(call, site, nodes)]
        )
        fault.advice.append(f"write {format_spec(kept)} for {format_spec(asked)}, or pad the array")
        fault.moves = None if call.operands and call.name != "reshard" else []
        if call.name == "reshard":
            self.charge(fault, jax.typeof(call.operands[0]), kept, mesh)
        return (result,)

    def operand_types(self, call: Call, site: Site, nodes: Sequence[Any]) -> str:
        named = [
            f"{name} is {type_text(x)}" if (name := site.code(node)) else type_text(x)
            for node, x in zip(nodes, call.operands, strict=True)
        ]
        listed = list(dict.fromkeys(named))
        more = f" and {len(listed) - 6} more" if len(listed) > 6 else ""
        return f"operands: {', '.join(listed[:6]) or 'none'}{more}"

    def mend_types(
        self, call: Call, mesh: AbstractMesh, site: Site, nodes: Sequence[Any], error: Exception
    ) -> tuple[Any] | None:
        replayed, unseen = site.replayed is not None, site.node is None and not site.between
        takes = site.library_takes_out_sharding if site.between else call.takes_sharding
        try:
            found = options(
                call,
                mesh,
                out_sharding=takes and not replayed,
                movable=[node is not None or (unseen and not replayed) for node in nodes],
                replayed=replayed,
                wanted=self.wanted,
            )
        except Exception:
            return None
        for option in found:
            run = option.runner(call, mesh)
            try:
                trial(run, call.operands)
                result = run(*call.operands)  # under vmap or grad, JAX has more to say here
            except Exception:
                continue
            self.blame_call(call, mesh, site, nodes, error, option, result)
            return (result,)
        return None

    def blame_call(
        self,
        call: Call,
        mesh: AbstractMesh,
        site: Site,
        nodes: Sequence[Any],
        error: Exception,
        option: Option,
        result: Any,
    ) -> None:
        primitive = hooks.failed_primitive(error)
        code, complaint = _DIAGNOSES.get(primitive or "", _MISMATCH)
        if "not implemented" in str(error) or "not currently implemented" in str(error):
            code, complaint = "no-sharding-rule", "has no rule in JAX for Explicit axes"
        elif "illegally sharded result" in str(error):
            code, complaint = "repeated-axis", "would use one mesh axis twice in its result"
        subject = site.code(site.node) or f"`{call.name}`"
        if site.replayed is not None:
            subject = f"`{primitive or call.name}`, in the derivative or vmap of this line,"
        elif site.between:
            subject = f"`{primitive or call.name}`, inside {site.code(site.node) or 'this call'},"
        details = [self.operand_types(call, site, nodes), f"JAX says: {gist(error)}"]
        fault = self.record(site, code, f"{subject} {complaint}", details)
        fault.moves = option.moves
        if option.remedy == "reshard":
            for index, (x, layout) in enumerate(zip(call.operands, option.operands, strict=True)):
                if layout != layout_in_type(x):
                    name = f"operand {index + 1}, {type_text(x)},"
                    spec = f", {format_spec(layout)}"
                    self.rewrite(fault, site, nodes[index], name, "jax.reshard", spec)
        elif site.replayed is not None:
            layouts = [type_of(var.aval).layout for var in site.replayed.outvars]
            spec = format_spec(layouts[0]) if len(layouts) == 1 else "P(...)"
            fault.advice.append(_auto_axes_advice(_auto_options(mesh, spec)))
        elif site.between:
            self.await_library(fault, site, mesh, option, result)
        else:
            self.prescribe(fault, site, mesh, option.remedy, result, call.operands)

    def prescribe(
        self, fault: Fault, site: Site, mesh: Any, remedy: str, result: Any, arrays: Sequence[Any]
    ) -> None:
        """Write the fix that gives the user's expression the type of `result`."""
        spec, text, node = spec_tree(result), site.text, site.node
        fault.edits, fault.advice = [], []
        if remedy == "out_sharding":
            edit = text and node and text.with_out_sharding(node, spec)
            words = f"pass `out_sharding={spec}` (to jnp.matmul for `@`, to `.at[].get` for `[]`)"
        else:
            parts = site.array_parts()
            passed = {id(x) for _, held in parts for x in held}
            edit, words = None, _auto_axes_advice(_auto_options(mesh, spec))
            if text and node and parts and all(id(x) in passed for x in arrays):
                edit = text.under_auto_axes(node, [n for n, _ in parts], _auto_options(mesh, spec))
        if edit:
            fault.edits.append(edit)
        else:
            fault.advice.append(words)

    def await_library(
        self, fault: Fault, site: Site, mesh: Any, option: Option, result: Any
    ) -> None:
        """The user can only change the call of the library, whose result is yet to come."""
        frame = site.between[0]
        if self.watched and self.watched[0] is frame:
            self.watched[1].append(fault)
            self.faults.remove(fault)
            return
        mine = [fault]
        self.watched = frame, mine
        fault.advice.append(_auto_axes_advice(_auto_options(mesh, "P(...)")))

        def returned(value: Any) -> None:
            leaves = jax.tree.leaves(value)
            if leaves and all(map(is_array, leaves)):
                remedy = option.remedy if len(mine) == 1 else "auto_axes"
                self.prescribe(fault, site, mesh, remedy, value, ())
            each = [other.moves for other in mine]
            fault.moves = None if None in each else [m for moves in each for m in moves or ()]

        on_return(frame, returned)


def as_explicit(mesh: Any) -> Any:
    types = tuple(AxisType.Explicit if t is AxisType.Auto else t for t in mesh.axis_types)
    return mesh.update(axis_types=types)


def _auto_options(mesh: AbstractMesh, spec: str) -> str:
    axes = f"axes={tuple(mesh.explicit_axes)!r}, " if mesh.manual_axes else ""
    return f"{axes}out_sharding={spec}"


def _auto_axes_advice(options: str) -> str:
    return (
        f"make this a function `f` of its arrays, and call `jax.sharding.auto_axes(f, {options})`"
    )
