"""The small pieces of HLO text: bracketed groups, strings, numbers and shapes.

The patterns for nested brackets are possessive, so that no input makes them backtrack.
"""

import re
from typing import Any

from meshwright.hlo.shape import ELEMENT_TYPES, TUPLE

STRING = r'"(?:[^"\\]++|\\.)*+"'
_DEEPEST = 24
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)", re.DOTALL)
_NUMBER = re.compile(r"-?\d+")
_COMMENT = re.compile(r"/\*[^*/]*+\*/")
_ARRAY = re.compile(r"(\w++)\[([^\]]*+)\](?:\{([\d,]*+)(?::(.*))?\})?", re.DOTALL)
_TILES = re.compile(r"T((?:\([\d,*]++\))++)")


def _group() -> str:
    plain = rf'[^"()\[\]{{}}]++|{STRING}'
    pattern = rf"[(\[{{](?:{plain})*+[)\]}}]"
    for _ in range(_DEEPEST):
        pattern = rf"[(\[{{](?:{plain}|{pattern})*+[)\]}}]"
    return pattern


#: Brackets of any kind with all that they hold.
GROUP = _group()
#: All up to the next comma, line end or closing bracket that is not inside a group or string.
ITEM = rf'(?:[^"()\[\]{{}},\n]++|{STRING}|{GROUP})++'
_ITEM = re.compile(ITEM)


def items(group: str) -> list[str]:
    """The parts of a bracketed list."""
    return [item.strip() for item in _ITEM.findall(_COMMENT.sub("", group[1:-1])) if item.strip()]


def numbers(text: str) -> list[int]:
    return list(map(int, _NUMBER.findall(text)))


def unquote(literal: str) -> str:
    """A quoted string's contents. XLA writes each byte beyond ASCII as an octal escape."""

    def byte(found: re.Match[bytes]) -> bytes:
        code = found[1]
        return bytes([int(code, 8)]) if code[1:] else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    text = literal[1:-1]
    return _ESCAPE.sub(byte, text.encode()).decode(errors="replace") if "\\" in text else text


def fill_shape(proto: Any, text: str) -> None:
    """Read a shape such as `bf16[8,128]{1,0:T(8,128)(2,1)S(1)}`, or a tuple of them."""
    if text.startswith("("):
        proto.element_type = TUPLE
        for element in items(text):
            fill_shape(proto.elements.add(), element)
        return
    found = _ARRAY.fullmatch(text)
    if not found or found[1] not in ELEMENT_TYPES:
        raise ValueError(f"{text:.40} is not a type that meshwright knows")
    proto.element_type = ELEMENT_TYPES[found[1]]
    proto.dimensions.extend(numbers(found[2]))
    layout, marks = proto.layout, found[4] or ""
    layout.minor_to_major.extend(numbers(found[3] or ""))
    if tiles := _TILES.match(marks):
        for tile in tiles[1].split(")")[:-1]:
            layout.tiles.add(dimensions=numbers(tile))
    if bits := re.search(r"E\((\d+)\)", marks):
        layout.element_bits = int(bits[1])
    if space := re.search(r"S\((\d+)\)", marks):
        layout.memory_space = int(space[1])
