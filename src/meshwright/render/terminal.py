"""Consoles, and the blocks that every view shares.

User text always goes through `Text`, so that brackets in it are never read as markup.
"""

import io
from collections.abc import Iterable

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from meshwright.model.errors import MeshwrightError
from meshwright.model.finding import Finding
from meshwright.model.source import Source

WIDTH = 100
SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def console(*, stderr: bool = False) -> Console:
    """A console as wide as the terminal, or of a fixed width in a pipe."""
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = WIDTH
    return made


def show(renderable: RenderableType, *, stderr: bool = False) -> None:
    out = console(stderr=stderr)
    if out.is_terminal:
        out.print(renderable)
    else:
        print(as_text(renderable), file=out.file, flush=True)


def as_text(renderable: RenderableType) -> str:
    lines = _record(renderable).export_text().splitlines()
    return "\n".join(line.rstrip() for line in lines)


def as_html(renderable: RenderableType) -> str:
    frame = '<pre style="font-family: monospace; line-height: 1.25">{code}</pre>'
    return _record(renderable).export_html(inline_styles=True, code_format=frame)


def _record(renderable: RenderableType) -> Console:
    recorder = Console(
        file=io.StringIO(),
        record=True,
        width=WIDTH,
        markup=False,
        highlight=False,
        emoji=False,
        force_jupyter=False,
    )
    recorder.print(renderable)
    return recorder


def hanging(label: Text | str, body: Text | str) -> Table:
    """`label`, then `body` wrapped clear of it."""
    grid = Table.grid()
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(*(Text(part) if isinstance(part, str) else part for part in (label, body)))
    return grid


def diagnostic(head: Text, source: Source | None, details: Iterable[str], fix: str) -> Group:
    """A headline, the source line, and what else there is to say."""
    margin = " " * max(2, len(str(source.line)) if source else 0)
    parts: list[RenderableType] = [head]
    if source is not None:
        parts.append(hanging(Text(f"{margin}--> ", "blue"), str(source)))
        if (code := source.text) is not None:
            bar = Text(f"{margin} |", "blue")
            number = Text(f"{source.line:>{len(margin)}} | ", "blue")
            parts += [bar, hanging(number, code), bar]
    bullet = Text(f"{margin} = ", "blue")
    parts += [hanging(bullet, detail) for detail in details]
    if fix:
        parts.append(hanging(bullet, Text.assemble(("fix: ", "bold green"), fix)))
    return Group(*parts)


def finding_view(finding: Finding) -> Group:
    label = f"{finding.severity}[{finding.code}]", SEVERITY_STYLES[finding.severity]
    head = Text.assemble(label, (f": {finding.message}", "bold"))
    return diagnostic(head, finding.source, finding.details, finding.fix)


def print_error(error: MeshwrightError) -> None:
    head = Text.assemble(("error", SEVERITY_STYLES["error"]), f": {error.message}")
    show(diagnostic(head, error.source, getattr(error, "__notes__", ()), error.fix), stderr=True)
