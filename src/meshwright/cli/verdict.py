"""Whether a command's result passes."""

from typing import Any


def status(result: Any) -> int:
    return int(any(finding.severity == "error" for finding in result.findings))
