"""The error for bad input, and the signals that end a user's script early."""

from typing import Any

from meshwright.model.source import Source


class MeshwrightError(ValueError):
    """Bad input: `message` names the cause, `fix` the remedy, `source` the user's line."""

    def __init__(self, message: str, fix: str = "", source: Source | None = None) -> None:
        super().__init__(message, fix, source)
        self.message, self.fix, self.source = message, fix, source

    def __str__(self) -> str:
        where = f"{self.source}: " if self.source else ""
        return where + self.message + (f"\nfix: {self.fix}" if self.fix else "")


class AbstractRead(BaseException):
    """A script needs the value of an array that is too large to compute.

    It is no `Exception`, so that the script cannot catch it and go on with a wrong value.
    """


class Finished(BaseException):
    """Carries an analysis's result out through user code, past its `except Exception`."""

    def __init__(self, result: Any) -> None:
        self.result = result
