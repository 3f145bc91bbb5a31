"""Something that the user should know about one line."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from meshwright.model.source import Source

Severity = Literal["error", "warning", "note"]
_URGENCY = {"error": 0, "warning": 1, "note": 2}


@dataclass(frozen=True, slots=True)
class Finding:
    """What is wrong, where, how much it costs and what to do.

    `code` is stable across releases. `source` is None where no line is known. `details` are
    further facts, one sentence each. `cost_bytes` ranks findings: the bytes per device and call
    that the fault moves or holds, or None where that is unknown.
    """

    code: str
    severity: Severity
    source: Source | None
    message: str
    fix: str
    details: tuple[str, ...] = ()
    cost_bytes: int | None = None


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Errors, then warnings, then notes, the costliest of each first."""
    return tuple(sorted(findings, key=lambda f: (_URGENCY[f.severity], -(f.cost_bytes or 0))))
