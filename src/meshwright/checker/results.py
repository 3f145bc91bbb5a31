"""What `check` and `estimate` return."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from meshwright.model.collective import Collective
from meshwright.model.finding import Finding
from meshwright.model.printable import Printable
from meshwright.model.source import Source


@dataclass(frozen=True, slots=True, repr=False)
class CheckResult(Printable):
    """The findings, errors first and in the order that the program meets them.

    `complete` is False where an error stopped the check, so that more may follow it. `types` has
    the types that each line produces, and `result_types` those of the flat results, both as they
    would be with every fix applied.
    """

    _view: ClassVar[str] = "check"

    name: str
    findings: tuple[Finding, ...]
    complete: bool
    types: Mapping[Source, tuple[str, ...]]
    result_types: tuple[str, ...]

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    def to_json(self) -> str:
        types = [{"source": source, "types": found} for source, found in self.types.items()]
        return _json("meshwright-check", self, types=types)

    def __repr__(self) -> str:
        return f"CheckResult({self.name}, errors={len(self.errors)}, findings={len(self.findings)})"


@dataclass(frozen=True, slots=True)
class LineCost:
    """One line's share of a call, per device. `peak_bytes` is what it holds at the peak."""

    source: Source | None
    seconds: float
    flops: int
    wire_bytes: int
    peak_bytes: int


@dataclass(frozen=True, slots=True, repr=False)
class Estimate(Printable):
    """The estimated price of one call, per device, with loop trips counted.

    `flops` are those of matrix products and convolutions. `seconds` is the sum of three parts:
    operations bound by arithmetic, operations bound by memory, and the communication that they do
    not hide. `peak_bytes` is the sum of three too: arguments, results that reuse no donated
    argument, and temporaries. `lines` are slowest first.
    """

    _view: ClassVar[str] = "estimate"

    name: str
    target: str
    mesh_shape: Mapping[str, int]
    flops: int
    wire_bytes: int
    arithmetic_seconds: float
    memory_seconds: float
    exposed_seconds: float
    hidden_seconds: float
    argument_bytes: int
    result_bytes: int
    temporary_bytes: int
    capacity_bytes: int | None
    collectives: tuple[Collective, ...]
    lines: tuple[LineCost, ...]
    findings: tuple[Finding, ...]

    @property
    def seconds(self) -> float:
        return self.arithmetic_seconds + self.memory_seconds + self.exposed_seconds

    @property
    def peak_bytes(self) -> int:
        return self.argument_bytes + self.result_bytes + self.temporary_bytes

    @property
    def fits(self) -> bool | None:
        """Whether the peak is within the chip's memory, or None if that has no limit."""
        return None if self.capacity_bytes is None else self.peak_bytes <= self.capacity_bytes

    @property
    def bound(self) -> Literal["arithmetic", "memory", "communication"]:
        """The largest part of `seconds`."""
        if self.exposed_seconds > max(self.arithmetic_seconds, self.memory_seconds):
            return "communication"
        return "arithmetic" if self.arithmetic_seconds > self.memory_seconds else "memory"

    def to_json(self) -> str:
        derived = {key: getattr(self, key) for key in ("seconds", "peak_bytes", "fits", "bound")}
        return _json("meshwright-estimate", self, **derived)

    def __repr__(self) -> str:
        return f"Estimate({self.name} on {self.target}, {self.seconds:.3g} s, {self.bound}-bound)"


def _json(form: str, result: Any, **replaced: Any) -> str:
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    document = {"format": form, "version": 1, **fields, **replaced}
    return json.dumps(document, indent=1, default=dataclasses.asdict) + "\n"
