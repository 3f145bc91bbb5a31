"""Python source as coloured pieces of plain text."""

import itertools
from collections.abc import Sequence

from pygments import token
from pygments.lexers.python import PythonLexer

#: A style's name, or "" for none, and the text in that style.
Token = tuple[str, str]

_WIDEST = 400
_STYLES = (
    (token.Comment, "comment"),
    (token.String.Doc, "comment"),
    (token.String, "string"),
    (token.Number, "number"),
    (token.Keyword, "keyword"),
    (token.Operator.Word, "keyword"),
    (token.Name.Function, "name"),
    (token.Name.Class, "name"),
)


def highlighted(lines: Sequence[str]) -> list[list[Token]]:
    """The tokens of each line, from the top of a file, where no string is open."""
    found: list[list[Token]] = [[]]
    source = "".join(line.rstrip("\r\n") + "\n" for line in lines)
    for _, kind, text in PythonLexer().get_tokens_unprocessed(source) if source else ():
        style = next((name for family, name in _STYLES if kind in family), "")
        first, *rest = text.split("\n")
        found[-1].append((style, first))
        found += [[(style, part)] for part in rest]
    return [_joined(tokens) for tokens in found]


def _joined(tokens: list[Token]) -> list[Token]:
    """Neighbours of one style as one token, up to the width that is worth showing."""
    joined: list[Token] = []
    room = _WIDEST
    for style, run in itertools.groupby(tokens, key=lambda each: each[0]):
        text = "".join(part for _, part in run)
        if len(text) > room:
            return [*joined, (style, text[:room]), ("comment", "\N{HORIZONTAL ELLIPSIS}")]
        joined += [(style, text)] if text else []
        room -= len(text)
    return joined
