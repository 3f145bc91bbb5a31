"""Which of a script's jitted functions is the step."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from meshwright._jax.interception import mesh_restorer
from meshwright._jax.stages import Program, function_name, trace
from meshwright._jax.tagging import CONSTRAINTS, Flow, tag
from meshwright.model.names import EVALUATION_WORDS, STEP_WORDS, words_of

_ONLY_PLACING = CONSTRAINTS | {"convert_element_type", "copy", "jit"}
_SCALARS = 16  # bytes: a key or a counter that goes round a loop is no state
_MOST_CALLS = 200


@dataclass(frozen=True, slots=True)
class _Candidate:
    program: Program
    in_context: Callable[[], Any]
    is_step: bool
    initialises: bool
    work: int


class Chooser:
    """Watches calls, and hands the chosen one to `take`.

    Without a wanted name, that is the first call that differentiates, or that returns new state
    and donates the old, is named like a step, or is fed its own results. Failing all that,
    `take_best` picks the heaviest.
    """

    def __init__(self, wanted: str | None, take: Callable[[Program], NoReturn]) -> None:
        self.wanted, self.take = wanted, take
        self.names: dict[str, bool] = {}  # each jitted function, and whether it has been called
        self.candidates: dict[str, _Candidate] = {}
        self.calls = 0

    def defined(self, fn: Any) -> None:
        self.names.setdefault(function_name(fn), False)

    def called(self, program: Program, fed_back: bool) -> None:
        name = program.name
        self.names[name] = True
        if self.wanted is not None:
            if self.wanted in (name, getattr(program.fn, "__qualname__", name)):
                self.take(program)
            return
        try:
            candidate = _judge(program, fed_back)
        except Exception:  # the analysis meets the same error, and is the one to explain it
            self.take(program)
        known = self.candidates.get(name)
        if candidate.is_step:
            self.take(program)
        if known is None or candidate.work > known.work:
            self.candidates[name] = candidate
        self.calls += 1
        # Wait longer for a function that has yet to be called, but not for ever.
        if self.calls >= _MOST_CALLS * (1 if all(self.names.values()) else 10):
            self.take_best()

    def take_best(self, *, even_initialisation: bool = False) -> None:
        """Returns only if there is nothing to take."""
        found = [c for c in self.candidates.values() if even_initialisation or not c.initialises]
        if found:
            best = max(found, key=lambda c: (not c.initialises, c.work))
            with best.in_context():
                self.take(best.program)


def _judge(program: Program, fed_back: bool) -> _Candidate:
    traced = trace(program)
    _, flow = tag(traced.inner.jaxpr)
    words = words_of(program.name)
    taken, made = (sum(value.bytes for value in vs) for vs in (flow.arguments, flow.results))
    initialises = "init" in words or (made > 16 * taken and taken < 1024)
    computes = any(op.primitive not in _ONLY_PLACING for op in flow.ops)
    differentiates = any(op.in_backward_pass for op in flow.ops)
    carried = _carried_bytes(flow)
    named = bool(words & STEP_WORDS)
    advances = carried > _SCALARS and (fed_back or named or (any(traced.donated) and computes))
    is_step = not initialises and (differentiates or (advances and not words & EVALUATION_WORDS))
    work = sum(value.bytes for op in flow.ops for value in op.outputs)
    return _Candidate(program, mesh_restorer(), is_step, initialises, work)


def _carried_bytes(flow: Flow) -> int:
    """The bytes of the arguments that have a result of the same type."""
    before, after = (
        Counter((value.shape, value.dtype, value.bytes) for value in values)
        for values in (flow.arguments, flow.results)
    )
    return sum(size * count for (_, _, size), count in (before & after).items())
