"""Which of the user's operations makes a collective necessary.

XLA labels a collective with the operand's producer, a loop or an argument as often as with its
cause. A reduction is owed to what left partial sums. Any other exchange is owed to what needed the
data elsewhere: the next operation, or a constraint that vanished in compilation.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from meshwright._jax.tagging import CROSSING, Op, Value
from meshwright.explainer.context import Context, size_of
from meshwright.explainer.origins import Origin, origin_of
from meshwright.explainer.walks import downstream, maker, moves, readers, renames
from meshwright.hlo.graph import COLLECTIVES, Array, Node

REDUCTIONS = frozenset({"all-reduce", "reduce-scatter"})
CONSTRAINTS = frozenset({"sharding_constraint", "reshard", "device_put"})
_WRITTEN_OUT = (
    "psum", "pmax", "pmin", "all_gather", "all_to_all", "ragged_all_to_all", "ppermute",
    "reduce_scatter", "pbroadcast", "unreduced_",
)  # fmt: skip
# These shift elements between neighbouring shards by themselves.
_SHIFTS = frozenset(
    {"slice", "pad", "concatenate", "rev", "split", "dynamic_slice", "dynamic_update_slice"}
    | {"conv_general_dilated", "dot_general", "select_and_scatter_add"}
)
_REGROUPS = frozenset({"reshape", "gather", "scatter", "scatter-add", "fft", "sort"})
# These accept any layout, and hand on the demands of what follows.
_ANY_LAYOUT = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    imag integer_pow is_finite le lgamma log log1p logistic lt max min mul name ne neg nextafter not
    or pow pvary real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square squeeze stop_gradient sub tan tanh transpose
    xor broadcast_in_dim optimization_barrier""".split()
) | {CROSSING}
_REACH = 64


@dataclass(frozen=True, slots=True)
class Cause:
    """`requested` is true where the user asked for this layout or collective in so many words.

    `result` is the exchanged array after the last of a chain of collectives, and `reader` the
    first operation to compute with it.
    """

    origin: Origin
    requested: bool
    result: Array
    reader: Node | None = None


def cause_of(cx: Context, node: Node) -> Cause:
    own = cx.origin(node)
    piece = max(range(len(node.outputs)), key=lambda n: node.outputs[n].shape.bytes)
    result = node.outputs[piece]
    if own.primitive.startswith(_WRITTEN_OUT):
        return Cause(own, True, result)
    if node.opcode in REDUCTIONS:
        return Cause(_summer(cx, node, own, piece), False, result)
    result = _end_of_chain(result)
    # What XLA adds around a collective, to cut and join its pieces, carries the same label.
    found = readers(
        cx, result, lambda n: n.opcode in COLLECTIVES or (moves(n) and cx.origin(n).op is own.op)
    )
    reader = min(found, key=lambda n: n.time, default=None)
    origin, requested = _needer(cx, node, own, result, found, reader)
    return Cause(origin, requested, result, reader)


def _summer(cx: Context, node: Node, own: Origin, piece: int) -> Origin:
    alone = len(node.inputs) == 1 and own.exact and own.primitive not in _ANY_LAYOUT | CONSTRAINTS
    origin = own if alone else maker(cx, node.inputs[piece])
    if origin.op and origin.primitive in _ANY_LAYOUT | CONSTRAINTS:
        passed = _ANY_LAYOUT | CONSTRAINTS | {"reshape"}
        behind = (op for op in _behind(origin.op, passed) if op.primitive not in passed)
        summing = next((op for op in behind if _sums(op)), None)
        origin = origin_of(summing) if summing else origin
    return origin if origin.source else own


def _sums(op: Op) -> bool:
    return op.primitive.startswith(("dot_", "conv_", "reduce_", "scatter", "gather", "ragged_dot"))


def _needer(
    cx: Context, node: Node, own: Origin, result: Array, found: list[Node], reader: Node | None
) -> tuple[Origin, bool]:
    ops = [op for n in found if (op := cx.origin(n).op)]
    shifted = own.primitive in _SHIFTS or own.primitive.startswith(("reduce_window", "cum"))
    if node.opcode == "collective-permute" and shifted:
        return own, False
    if node.opcode != "all-gather" and own.primitive in _REGROUPS:
        return own, False
    if own.op in ops and own.primitive not in _ANY_LAYOUT | CONSTRAINTS:
        return own, False
    first = cx.origin(reader).op if reader else None
    # Constraints between the producer and the reader, nearest to the reader first.
    behind = _behind(first, _ANY_LAYOUT | CONSTRAINTS) if first else _before_results(cx, own)
    for op in (first, *behind, own.op):
        if op and op.primitive in CONSTRAINTS:
            size = _shard_size(op)
            if size == _size(node, result) or (size and is_cut_again(result)):
                return origin_of(op), True
    if first is None:
        regrouped = own.primitive in _SHIFTS - {"dot_general"} | _REGROUPS
        return (own, False) if regrouped else (cx.returns, True)
    if (region := _manual_region(first)) and region is not _manual_region(own.op):
        return origin_of(region), True
    needer = _first_to_insist(first)
    if needer and needer.primitive in CONSTRAINTS:
        return origin_of(needer), True
    if first.primitive in _ANY_LAYOUT and own.primitive in _REGROUPS:
        return own, False
    return (origin_of(needer), False) if needer else (cx.returns, True)


def _size(node: Node, result: Array) -> int:
    split = node.opcode == "all-to-all" and result.producer is node
    return sum(array.shape.size for array in node.outputs) if split else result.shape.size


def _end_of_chain(array: Array) -> Array:
    """XLA gathers over two mesh axes one after the other."""
    while array.producer.opcode == "all-gather":
        users = [(at, user) for at, user in downstream(array, renames) if user]
        if len(users) != 1 or users[0][1].opcode != "all-gather":
            break
        operand, following = users[0]
        array = following.outputs[following.inputs.index(operand)]
    return array


def is_cut_again(array: Array) -> bool:
    """Whether each device keeps only its own part of a gathered array."""

    def keeps_all(node: Node) -> bool:
        return renames(node) or node.opcode in ("reshape", "transpose", "convert")

    users = [user for _, user in downstream(array, keeps_all) if user]
    return bool(users) and all(
        user.opcode == "dynamic-slice" and any(map(_depends_on_device, user.inputs[1:]))
        for user in users
    )


def _depends_on_device(index: Array) -> bool:
    queue, seen = [index], {index}
    while queue and len(seen) < _REACH:
        node = queue.pop().producer
        if node.opcode in ("partition-id", "replica-id"):
            return True
        queue.extend(array for array in node.inputs if array not in seen)
        seen.update(node.inputs)
    return False


def _behind(op: Op, passed: frozenset[str]) -> Iterator[Op]:
    """The traced operations that feed `op`, nearest first, looking through those in `passed`."""
    queue, seen = deque([op]), {op}
    while queue and len(seen) < _REACH:
        for value in queue.popleft().inputs:
            if (before := value.producer) and before not in seen and value.shape:
                seen.add(before)
                yield before
                if before.primitive in passed:
                    queue.append(before)


def _before_results(cx: Context, own: Origin) -> Iterator[Op]:
    """With no reader, the constraints that follow the producer on its way out."""
    needer = _first_to_insist(own.op, skip_first=True) if own.op else None
    if needer:
        yield needer
    elif own.op is None:
        made = (result.value.producer for result in cx.results)
        yield from (op for op in made if op and op.inputs and op.inputs[0].argument is not None)


def _first_to_insist(op: Op, *, skip_first: bool = False) -> Op | None:
    """The first operation from `op` on that cares about layout. None if only the results do."""
    for _ in range(_REACH):
        if not skip_first and op.primitive not in _ANY_LAYOUT:
            return op
        users = [user for value in op.outputs for user in value.users]
        if constraint := next((user for user in users if user.primitive in CONSTRAINTS), None):
            return constraint
        if not skip_first and sum(map(_has_own_layout, set(op.inputs))) > 1:
            return op  # two operands may disagree
        if not users:
            return None
        op, skip_first = users[0], False
    return op


def _has_own_layout(value: Value) -> bool:
    made = value.producer.primitive if value.producer else ""
    return size_of(value) > 1 and made not in ("broadcast_in_dim", "iota")


def _manual_region(op: Op | None) -> Op | None:
    while op and op.primitive != "shard_map":
        op = op.parent
    return op


def _shard_size(constraint: Op) -> int | None:
    """The elements on each device that a constraint asks for."""
    params = constraint.params
    sharding = params.get("sharding") or params.get("dst_sharding") or params["devices"][0]
    if not hasattr(sharding, "spec"):
        return None
    axes = [a for part in sharding.spec for a in (part if isinstance(part, tuple) else (part,))]
    ways = math.prod(sharding.mesh.shape[axis] for axis in axes if isinstance(axis, str))
    return size_of(constraint.outputs[0]) // ways
