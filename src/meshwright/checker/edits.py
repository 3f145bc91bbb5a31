"""Fixes as changes to the user's own text, which compose when a line needs several."""

import ast
import bisect
import functools
import itertools
import linecache
import re
import tokenize
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple

#: What can call JAX: an expression, or `x += y`.
Node = ast.expr | ast.AugAssign


class Span(NamedTuple):
    """Offsets into a file's bytes, which is how Python counts columns."""

    start: int
    end: int

    def holds(self, other: "Span") -> bool:
        return self.start <= other.start and other.end <= self.end


class Edit(NamedTuple):
    """Replace `span` with `parts`: new text, and old text that other edits may change in turn."""

    span: Span
    parts: tuple[str | Span, ...]


class Text:
    """A source file, parsed."""

    def __init__(self, lines: Sequence[str]) -> None:
        encoded = [line.encode() for line in lines]
        for token in tokenize.generate_tokens(functools.partial(next, iter(lines), "")):
            if token.type == tokenize.COMMENT:  # blanked, so that code can be joined into one line
                row, column = token.start
                code = lines[row - 1][:column].encode()
                encoded[row - 1] = code.ljust(len(encoded[row - 1]) - 1) + b"\n"
        self.data = b"".join(encoded)
        self.starts = [0, *itertools.accumulate(map(len, encoded))]
        self.ending_at: dict[tuple[int | None, int | None], list[Node]] = {}
        self.functions: list[ast.Lambda | ast.FunctionDef] = []
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.Call | ast.BinOp | ast.Subscript | ast.Compare | ast.AugAssign):
                self.ending_at.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
            elif isinstance(node, ast.Lambda | ast.FunctionDef):
                self.functions.append(node)

    def expression(self, code: CodeType, offset: int) -> Node | None:
        """The call, operator or subscript that the instruction at `offset` evaluates."""
        line, end_line, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        nodes = self.ending_at.get((end_line, end), [])
        exact = (node for node in nodes if (node.lineno, node.col_offset) == (line, column))
        # Python starts a method call that spans lines at the method's name.
        chained = (
            node
            for node in nodes
            if isinstance(node, ast.Call) and node.lineno < (line or 0) == node.func.end_lineno
        )
        return next(itertools.chain(exact, chained), None)

    def returned(self, code: CodeType, path: Sequence[Any]) -> ast.expr | None:
        """What a function with one `return` gives at a pytree path, if that is written out."""
        places = [
            Span(self.starts[line - 1] + column, self.starts[end_line - 1] + end)
            for line, end_line, column, end in code.co_positions()
            if line and end_line and column is not None and end and end_line < len(self.starts)
        ]
        named = (f for f in self.functions if getattr(f, "name", "<lambda>") == code.co_name)
        around = [f for f in named if places and self.span(f).holds(places[-1])]
        if not around:
            return None
        function = max(around, key=self.span)
        returns = [n.value for n in ast.walk(function) if isinstance(n, ast.Return)]
        node, *others = [function.body] if isinstance(function, ast.Lambda) else returns or [None]
        for key in path:
            members = getattr(node, "elts", ())
            if not hasattr(key, "idx") or any(isinstance(m, ast.Starred) for m in members):
                return None
            node = members[key.idx] if members else None
        return None if others else node

    def span(self, node: ast.expr | ast.stmt) -> Span:
        assert node.end_lineno is not None and node.end_col_offset is not None
        start = self.starts[node.lineno - 1] + node.col_offset
        return Span(start, self.starts[node.end_lineno - 1] + node.end_col_offset)

    def read(self, span: Span) -> str:
        return self.data[span.start : span.end].decode()

    def wrap(self, node: ast.expr, before: str, after: str) -> Edit:
        return Edit(self.span(node), (before, self.span(node), after))

    def call(self, node: ast.expr, function: str, arguments: Iterable[ast.expr | str]) -> Edit:
        """Replace `node` with a call."""
        parts: list[str | Span] = []
        for argument in arguments:
            parts += [", ", argument if isinstance(argument, str) else self.span(argument)]
        return Edit(self.span(node), (f"{function}(", *parts[1:], ")"))

    def with_out_sharding(self, node: Node, spec: str) -> Edit | None:
        """`node` in the spelling that takes `out_sharding`."""
        keyword, span = f"out_sharding={spec}", self.span(node)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            return self.call(node, "jnp.matmul", [node.left, node.right, keyword])
        if isinstance(node, ast.Subscript):
            cut = self.data.index(b"[", self.span(node.value).end)
            return Edit(
                span, (Span(span.start, cut), ".at", Span(cut, span.end), f".get({keyword})")
            )
        if not isinstance(node, ast.Call):
            return None
        for given in node.keywords:
            if given.arg == "out_sharding":
                return Edit(self.span(given.value), (spec,))
        head = Span(span.start, span.end - 1)
        comma = "" if one_line(self.read(head)).endswith(("(", ",")) else ","
        return Edit(span, (head, f"{comma} {keyword})"))

    def under_auto_axes(self, node: ast.expr, arrays: Sequence[ast.expr], options: str) -> Edit:
        """`node` as a function of its `arrays`, since `auto_axes` casts only what it is passed."""
        taken = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        fresh = (name for name in "abcdefghijklmnopqrstuvwxyz" if name not in taken)
        names: dict[str, ast.expr] = {}
        renames = []
        for array in sorted(arrays, key=self.span):
            name = array.id if isinstance(array, ast.Name) else next(fresh)
            names.setdefault(name, array)
            renames.append(Edit(self.span(array), (name,)))
        body = f"lambda {', '.join(names)}: {self.render(self.span(node), renames)}"
        return self.call(node, f"jax.sharding.auto_axes({body}, {options})", names.values())

    def render(self, span: Span, edits: Sequence[Edit]) -> str:
        """The text of `span` after `edits`. Of two edits to one span, the later goes outside."""
        inside = [e for e in edits if span.holds(e.span)]
        pieces, at = [], span.start
        for edit in _outermost(inside):
            others = [other for other in inside if other is not edit]
            pieces.append(self.read(Span(at, edit.span.start)))
            pieces += (p if isinstance(p, str) else self.render(p, others) for p in edit.parts)
            at = edit.span.end
        return "".join([*pieces, self.read(Span(at, span.end))])

    def instructions(self, edits: Sequence[Edit], line: int) -> str:
        """The edits in words, as in "replace `a @ b` with `jnp.matmul(a, b, ...)`"."""
        changes = []
        for span, _ in _outermost([Edit(self.quotable(edit.span), ()) for edit in edits]):
            old, new = one_line(self.read(span)), one_line(self.render(span, edits))
            first, last = (
                bisect.bisect_right(self.starts, at) for at in (span.start, span.end - 1)
            )
            where = "" if first <= line <= last else f" on line {first}"
            changes.append(f"`{old}` with `{new}`{where}")
        return "replace " + ", and ".join(changes)

    def quotable(self, span: Span) -> Span:
        """`span`, or the least expression around it whose text occurs only once on its line."""
        number = bisect.bisect_right(self.starts, span.start)
        line = self.read(Span(self.starts[number - 1], self.starts[number]))
        around = (self.span(node) for nodes in self.ending_at.values() for node in nodes)
        if line.count(self.read(span)) <= 1:
            return span
        wider = [s for s in around if s.holds(span) and line.count(self.read(s)) == 1]
        start = self.starts[number - 1] + len(line) - len(line.lstrip())
        return max(wider, key=lambda s: s.start - s.end, default=Span(start, span.end))


def _outermost(edits: Sequence[Edit]) -> list[Edit]:
    kept: list[Edit] = []
    for edit in sorted(edits, key=lambda e: (e.span.start, -e.span.end, -edits.index(e))):
        if not kept or edit.span.start >= kept[-1].span.end:
            kept.append(edit)
    return kept


def one_line(code: str) -> str:
    """Code with its line breaks taken out."""
    code = re.sub(r"(?<=[(\[])\s*\n\s*|\s*\n\s*(?=[)\],.]|$)", "", code)
    return re.sub(r"\s*\n\s*", " ", code)


def text_of(file: str) -> Text | None:
    """The file as it stands now, or None where it cannot be read or parsed."""
    return _parsed(tuple(linecache.getlines(file)))


@functools.lru_cache(maxsize=16)
def _parsed(lines: tuple[str, ...]) -> Text | None:
    try:
        return Text(lines) if lines else None
    except (SyntaxError, tokenize.TokenError):
        return None
