"""An estimate: the totals, then the lines and collectives that make them up."""

from collections import Counter

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from meshwright.checker.results import Estimate
from meshwright.model.layout import format_axes
from meshwright.model.source import Source
from meshwright.model.units import format_bytes
from meshwright.render.terminal import finding_view, hanging

_ROWS = 8


def view(cost: Estimate) -> Group:
    mesh = ", ".join(f"{axis}={size}" for axis, size in cost.mesh.items()) or "none"
    room = f" of {format_bytes(cost.capacity_bytes)}" if cost.capacity_bytes else ""
    hidden = f" ({_seconds(cost.hidden_seconds)} more is hidden)"
    totals = {
        "time": f"{_seconds(cost.seconds)}, bound by {cost.bound}: "
        f"{_seconds(cost.arithmetic_seconds)} arithmetic, {_seconds(cost.memory_seconds)} memory, "
        f"{_seconds(cost.exposed_seconds)} communication{hidden if cost.hidden_seconds else ''}",
        "memory": f"{format_bytes(cost.peak_bytes)}{room}: {format_bytes(cost.argument_bytes)} "
        f"arguments, {format_bytes(cost.output_bytes)} outputs, "
        f"{format_bytes(cost.temporary_bytes)} temporaries",
        "work": f"{_flops(cost.flops)} in matrix products, {format_bytes(cost.wire_bytes)} sent",
    }
    title = (
        f"Estimate for `{cost.function}` on {cost.target} (mesh {mesh}), per device, not compiled"
    )
    parts: list[RenderableType] = [Text(title, "bold")]
    parts += [hanging(Text(f"  {label:8}", "blue"), text) for label, text in totals.items()]
    if cost.lines:
        parts += [Text(), _lines(cost)]
    if cost.collectives:
        parts += [Text(), _collectives(cost)]
    for finding in cost.findings:
        parts += [Text(), finding_view(finding)]
    return Group(*parts)


def _table(left: list[str], right: list[str], rows: list[list[str]], noun: str) -> Group:
    table = Table(box=None, header_style="blue", padding=(0, 0, 0, 2))
    for name in left:
        table.add_column(name, overflow="fold")
    for name in right:
        table.add_column(name, justify="right", no_wrap=True)
    for row in rows[:_ROWS]:
        table.add_row(*map(Text, row))
    rest = [Text(f"  and {len(rows) - _ROWS} more in .{noun}", "dim")] if rows[_ROWS:] else []
    return Group(table, *rest)


def _lines(cost: Estimate) -> Group:
    rows = [
        [
            _where(line.source),
            _seconds(line.seconds),
            _flops(line.flops) if line.flops else "",
            *(format_bytes(count) if count else "" for count in (line.wire_bytes, line.peak_bytes)),
        ]
        for line in cost.lines
    ]
    return _table(["line"], ["time", "work", "sent", "at the peak"], rows, "lines")


def _collectives(cost: Estimate) -> Group:
    sent: Counter[tuple[str, str, str]] = Counter()
    runs: dict[tuple[str, str, str], int | None] = {}
    for each in cost.collectives:
        key = _where(each.source), each.kind, format_axes(each.axes)
        sent[key] += each.wire_bytes * (1 if each.count is None else each.count)
        so_far = runs.get(key, 0)
        runs[key] = None if each.count is None or so_far is None else so_far + each.count
    rows = [
        [*key, "?" if runs[key] is None else f"{runs[key]:,}", format_bytes(total)]
        for key, total in sent.most_common()
    ]
    return _table(["line", "collective", "over"], ["runs", "sent"], rows, "collectives")


def _where(source: Source | None) -> str:
    return str(source) if source else "(no line)"


def _seconds(seconds: float) -> str:
    unit, scale = next(
        ((u, s) for u, s in (("s", 1), ("ms", 1e-3)) if seconds >= s * 0.9995 or not seconds),
        ("us", 1e-6),
    )
    return f"{seconds / scale:,.0f} {unit}" if seconds >= 999 else f"{seconds / scale:.3g} {unit}"


def _flops(count: float) -> str:
    for prefix in ("", "k", "M", "G", "T", "P", "E"):  # noqa: B007
        if count < 999.5:
            break
        count /= 1000
    return f"{count:.3g} {prefix}FLOP"
