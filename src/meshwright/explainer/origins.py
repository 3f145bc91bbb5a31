"""From a compiled operation back to the line that it came from."""

from dataclasses import dataclass
from typing import Any

from meshwright._jax.tagging import Flow, Op
from meshwright.hlo.frames import call_stack
from meshwright.hlo.graph import Node
from meshwright.model.collective import Phase
from meshwright.model.source import Source, user_frames


@dataclass(frozen=True, slots=True)
class Origin:
    """`op` is the traced operation, where it is known. `stack` lists the innermost line first."""

    stack: tuple[Source, ...]
    phase: Phase | None = None
    op: Op | None = None

    @property
    def source(self) -> Source | None:
        return self.stack[0] if self.stack else None

    @property
    def primitive(self) -> str:
        return self.op.primitive if self.op else ""

    @property
    def exact(self) -> bool:
        """Whether this is one operation of the user's, not the machinery of a loop or call."""
        return self.op is not None and not self.op.has_body


UNKNOWN = Origin(())


def origin_of(op: Op) -> Origin:
    return Origin(op.stack, _phase(op), op)


def at_line(source: Source | None) -> Origin:
    return Origin((source,) if source else ())


class Origins:
    """Reads each instruction's own label. For an inserted copy or collective, it proves little."""

    def __init__(self, module: Any, flow: Flow) -> None:
        self._module, self._flow = module, flow
        self._known: dict[tuple[str, int], Origin] = {}

    def __call__(self, node: Node) -> Origin:
        key = name, frame = node.proto.metadata.op_name, node.proto.metadata.frame_id
        if key not in self._known:
            if op := self._flow.op_named(name):
                self._known[key] = origin_of(op)
            else:
                self._known[key] = Origin(tuple(user_frames(call_stack(self._module, frame))))
        return self._known[key]


def _phase(op: Op) -> Phase:
    if "rematted_computation" in op.scopes:
        return "recompute"
    return "backward" if op.in_backward_pass else "forward"
