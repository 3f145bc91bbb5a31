"""Lets a result show itself in a terminal and in a notebook."""

import importlib
from typing import Any, ClassVar


class Printable:
    """A result that `meshwright.render.<_view>.view(result)` can draw.

    The renderer is looked up by name when asked for, so that analyses need not import it.
    """

    __slots__ = ()
    _view: ClassVar[str]

    def __rich__(self) -> Any:
        return _renderer("terminal").Literally(_renderer(self._view).view(self))

    def __str__(self) -> str:
        return _renderer("terminal").as_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return _renderer("terminal").as_html(self)


def _renderer(name: str) -> Any:
    return importlib.import_module(f"meshwright.render.{name}")
