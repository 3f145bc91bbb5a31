"""Lets a result show itself in a terminal, in a notebook and as a page."""

import importlib
import os
from typing import Any, ClassVar

from meshwright.model.files import write_atomically


class Printable:
    """A result that `render.<_view>.view` can draw, and `render.html.<_view>.page` can lay out.

    The renderers are looked up by name when asked for, so that analyses need not import them.
    """

    __slots__ = ()
    _view: ClassVar[str]

    def to_html(self) -> str:
        """One page that needs no other file and no network. It quotes the lines that it names."""
        return _renderer("html.document").document(self._page())

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write `to_html()` to a file, whole or not at all."""
        write_atomically(path, self.to_html())

    def __rich__(self) -> Any:
        return _renderer("terminal").Literally(_renderer(self._view).view(self))

    def __str__(self) -> str:
        return _renderer("terminal").as_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return _renderer("html.document").inline(self._page(), _renderer("terminal").as_html(self))

    def _page(self) -> Any:
        return _renderer(f"html.{self._view}").page(self)


def _renderer(name: str) -> Any:
    return importlib.import_module(f"meshwright.render.{name}")
