"""The error for input that meshwright cannot work with."""

from meshwright.model.source import Source


class MeshwrightError(ValueError):
    """Bad input: `message` names the cause, `fix` the remedy, `source` the user's line."""

    def __init__(self, message: str, fix: str = "", source: Source | None = None) -> None:
        super().__init__(message, fix, source)
        self.message, self.fix, self.source = message, fix, source

    def __str__(self) -> str:
        where = f"{self.source}: " if self.source else ""
        return where + self.message + (f"\nfix: {self.fix}" if self.fix else "")
