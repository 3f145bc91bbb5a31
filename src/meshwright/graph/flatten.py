"""Turn a traced program into a graph."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from meshwright._jax import jaxprs
from meshwright._jax.frames import source_of
from meshwright.graph.nodes import Graph, Op, Pin, Region, Type, Value
from meshwright.model.errors import MeshwrightError
from meshwright.model.layout import Axes, layout_of, whole
from meshwright.model.source import Source

#: Primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint", "composite"), "jaxpr"),
    **dict.fromkeys(("eval_jaxpr", "xla_metadata_call", "compute_on"), "jaxpr"),
    **dict.fromkeys(("call", "closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "custom_vmap_call": "call",
    "remat_opt": "fwd_jaxpr",
}


@dataclasses.dataclass(frozen=True, slots=True)
class _Place:
    """What an equation inherits from those around it."""

    region: Region
    source: Source | None = None
    scopes: tuple[Any, ...] = ()
    manual: Axes = ()


def flatten(signature: jaxprs.Signature) -> Graph:
    """The graph of everything that was traced, dead code included."""
    builder = _Builder()
    graph, place = builder.graph, _Place(Region("program"))
    for var, path, given, declared, donated in zip(
        signature.jaxpr.jaxpr.invars,
        signature.paths,
        signature.given,
        signature.declared,
        signature.donated,
        strict=True,
    ):
        value = builder.value(var.aval, place)
        value.path, value.pin = path, builder.pin(declared or given, value)
        graph.arguments.append(value)
        if donated:
            graph.donated.append(value)
    results = builder.body(signature.jaxpr, graph.arguments, place)
    graph.results = builder.constrained(results, signature.out_shardings, place)
    return graph


def type_of(aval: Any) -> Type:
    array = getattr(aval, "inner_aval", aval)  # a mutable reference holds an array
    if not isinstance(array, jaxprs.ShapedArray):
        return Type((), "token", 0, (), (), (), str(aval))
    if not all(isinstance(size, int) for size in array.shape):
        raise MeshwrightError(
            f"the shape of {jaxprs.type_name(array)} is symbolic", "give concrete sizes"
        )
    mesh, spec = array.sharding.mesh, array.sharding.spec
    return Type(
        array.shape,
        jaxprs.dtype_name(array.dtype),
        array.dtype.itemsize,
        layout_of(spec, array.ndim),
        tuple(mesh.explicit_axes),
        tuple(axis for axis in mesh.axis_names if axis in spec.unreduced),
        jaxprs.type_name(aval),
    )


class _Builder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.types: dict[Any, Type] = {}
        self.constants: dict[int, Value] = {}

    def value(self, aval: Any, place: _Place) -> Value:
        if aval not in self.types:
            self.types[aval] = type_of(aval)
            if isinstance(aval, jaxprs.ShapedArray):
                self.meet(aval.sharding.mesh)
        return Value(self.types[aval], place.manual)

    def meet(self, mesh: Any) -> None:
        if not mesh.empty and (sizes := dict(mesh.shape)) not in self.graph.meshes:
            self.graph.meshes.append(sizes)

    def pin(self, sharding: Any, value: Value) -> Pin | None:
        if sharding is None:
            return None
        self.meet(sharding.mesh)
        parts = enumerate(sharding.spec.partitions)
        loose = frozenset(dim for dim, part in parts if part is PartitionSpec.UNCONSTRAINED)
        return Pin(layout_of(sharding.spec, len(value.shape)), loose)

    def emit(
        self,
        name: str,
        operands: Sequence[Value],
        results: list[Value],
        place: _Place,
        params: Mapping[str, Any] | None = None,
    ) -> Op:
        op = Op(name, [*operands], results, params or {}, place.region, place.source, place.scopes)
        for value in results:
            value.producer = op
        self.graph.ops.append(op)
        return op

    def step(self, name: str, operand: Value, aval: Any, place: _Place, **params: Any) -> Value:
        return self.emit(name, [operand], [self.value(aval, place)], place, params).results[0]

    def constrained(
        self, values: Sequence[Value], shardings: Sequence[Any], place: _Place
    ) -> list[Value]:
        results = list(values)
        for i, sharding in enumerate(jaxprs.named_shardings(shardings)):
            if sharding is not None:
                results[i] = Value(values[i].type, place.manual, pin=self.pin(sharding, values[i]))
                producer = values[i].producer
                where = dataclasses.replace(
                    place, source=place.source or (producer.source if producer else None)
                )
                self.emit("sharding_constraint", [values[i]], [results[i]], where)
        return results

    def constant(self, aval: Any, content: Any, place: _Place) -> Value:
        if not getattr(aval, "shape", ()):
            value = self.value(aval, place)
            value.literal = content
            return value
        if id(content) not in self.constants:
            value = self.constants[id(content)] = self.value(aval, place)
            (sharding,) = jaxprs.named_shardings([getattr(content, "sharding", None)])
            value.pin = self.pin(sharding, value)
            self.graph.constants.append(value)
        return self.constants[id(content)]

    def body(self, closed: Any, inputs: Sequence[Value], outer: _Place) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, content in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = self.constant(var.aval, content, outer)

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [
                self.constant(a.aval, a.val, outer) if isinstance(a, jaxprs.Literal) else values[a]
                for a in atoms
            ]

        for eqn in jaxpr.eqns:
            info = eqn.source_info
            scopes = (*outer.scopes, info.name_stack) if info.name_stack.stack else outer.scopes
            source = source_of(info.traceback, outer.source)
            place = _Place(outer.region, source, scopes, outer.manual)
            values.update(
                zip(eqn.outvars, self.equation(eqn, read(eqn.invars), place), strict=True)
            )
        return read(jaxpr.outvars)

    def equation(self, eqn: Any, operands: list[Value], place: _Place) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name == "jit":
            operands = self.constrained(operands, params["in_shardings"], place)
            results = self.body(params["jaxpr"], operands, place)
            return self.constrained(results, params["out_shardings"], place)
        if params.get("differentiated") and params.get("prevent_cse"):
            operands = [self.barrier(value, place) for value in operands]
        if name in _CALLS:
            callee = params[_CALLS[name]] if _CALLS[name] in params else params["call_jaxpr"]
            return self.body(callee, operands, place)
        if name == "custom_linear_solve":
            return self.body(*jaxprs.linear_solve_call(params, operands), place)
        if name in _REGIONS:
            return _REGIONS[name](self, eqn, operands, place)
        results = [self.value(var.aval, place) for var in eqn.outvars]
        if name in ("sharding_constraint", "device_put"):
            asked = jaxprs.named_shardings(params.get("devices") or [params["sharding"]])
            for operand, result, sharding in zip(operands, results, asked, strict=True):
                result.pin = self.pin(sharding, result)
                self.emit("sharding_constraint", [operand], [result], place)
            return results
        self.emit(name, operands, results, place, params).has_effects = bool(eqn.effects)
        return results

    def barrier(self, value: Value, place: _Place) -> Value:
        """What `jax.checkpoint` recomputes from must not be taken for the forward pass's value."""
        hidden = Value(value.type, value.manual)
        return self.emit("optimization_barrier", [value], [hidden], place).results[0]

    def enter(
        self, initial: Sequence[Value], variables: Sequence[Any], place: _Place
    ) -> list[Value]:
        pairs = zip(initial, variables, strict=True)
        return [self.step("loop_enter", value, var.aval, place) for value, var in pairs]

    def leave(self, carries: Sequence[Value], nexts: Sequence[Value], body: _Place) -> list[Value]:
        finals = [Value(carry.type, body.manual) for carry in carries]
        for carry, value, final in zip(carries, nexts, finals, strict=True):
            self.emit("loop_next", [value], [final], body)
            self.graph.ties.append((carry, final))
        return finals

    def scan_(self, eqn: Any, operands: list[Value], place: _Place) -> list[Value]:
        closed = eqn.params["jaxpr"]
        variables = closed.jaxpr.invars
        fixed, carried = jaxprs.scan_counts(eqn.params)
        stacked = fixed + carried
        carries = self.enter(operands[fixed:stacked], variables[fixed:stacked], place)
        region = Region("loop", place.region, eqn.params["length"], place.source)
        body = dataclasses.replace(place, region=region)
        slices = [
            self.step("scan_slice", value, var.aval, body)
            for value, var in zip(operands[stacked:], variables[stacked:], strict=True)
        ]
        results = self.body(closed, [*operands[:fixed], *carries, *slices], body)
        stacks = [
            self.step("scan_stack", value, var.aval, body)
            for value, var in zip(results[carried:], eqn.outvars[carried:], strict=True)
        ]
        return self.leave(carries, results[:carried], body) + stacks

    def while_(self, eqn: Any, operands: list[Value], place: _Place) -> list[Value]:
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]
        carries = self.enter(operands[second:], eqn.outvars, place)
        region = Region("loop", place.region, None, place.source)
        body = dataclasses.replace(place, region=region)
        (test,) = self.body(eqn.params["cond_jaxpr"], [*operands[:first], *carries], body)
        self.emit("loop_test", [test], [], body)
        nexts = self.body(eqn.params["body_jaxpr"], [*operands[first:second], *carries], body)
        for initial, carry, following in zip(operands[second:], carries, nexts, strict=True):
            if region.trips is None:
                region.trips = _counted_trips(test, initial, carry, following)
        return self.leave(carries, nexts, body)

    def cond_(self, eqn: Any, operands: list[Value], place: _Place) -> list[Value]:
        branches, choice = eqn.params["branches"], object()
        if eqn.params.get("branches_platforms"):  # chosen when lowering; the last is the default
            return self.body(branches[-1], operands[1:], place)
        exits = []
        for branch in branches:
            region = Region("branch", place.region, None, place.source, choice)
            inside = dataclasses.replace(place, region=region)
            self.emit("loop_test", operands[:1], [], inside)
            results = zip(self.body(branch, operands[1:], inside), eqn.outvars, strict=True)
            exits.append([self.step("branch_exit", v, var.aval, inside) for v, var in results])
        self.graph.ties += zip(*exits, strict=True)
        return exits[-1]

    def shard_map_(self, eqn: Any, operands: list[Value], place: _Place) -> list[Value]:
        params = eqn.params
        self.meet(params["mesh"])
        taken = tuple(a for a in params["mesh"].axis_names if a in params["newly_manual_axes"])
        inside = dataclasses.replace(place, manual=(*place.manual, *taken))

        def cross(name: str, value: Value, var: Any, spec: Any, where: _Place) -> Value:
            rank = len(value.shape)
            split = layout_of(spec, rank) if isinstance(spec, PartitionSpec) else whole(rank)
            return self.step(name, value, var.aval, where, split=split)

        entering = zip(operands, params["jaxpr"].invars, params["in_specs"], strict=True)
        blocks = [cross("manual_enter", *each, inside) for each in entering]
        results = self.body(params["jaxpr"], blocks, inside)
        leaving = zip(results, eqn.outvars, params["out_specs"], strict=True)
        return [cross("manual_exit", *each, place) for each in leaving]


_REGIONS = {
    "scan": _Builder.scan_,
    "while": _Builder.while_,
    "cond": _Builder.cond_,
    "shard_map": _Builder.shard_map_,
}


def _counted_trips(test: Value, initial: Value, counter: Value, following: Value) -> int | None:
    """The trips of `while counter < limit: counter += stride`, where all are known integers."""
    compare, advance = test.producer, following.producer
    if not (compare and advance and compare.name in ("lt", "le") and advance.name == "add"):
        return None
    if compare.operands[0] is not counter or advance.operands[0] is not counter:
        return None
    known = initial.literal, compare.operands[1].literal, advance.operands[1].literal
    if counter.type.dtype[0] not in "iu" or any(number is None for number in known):
        return None
    start, limit, stride = map(int, known)
    return len(range(start, limit + (compare.name == "le"), stride)) if stride > 0 else None
