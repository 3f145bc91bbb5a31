"""Results as versioned JSON. A dataclass's annotations are its schema."""

import dataclasses
import functools
import json
import os
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from meshwright.model.errors import MeshwrightError

T = TypeVar("T")
_hints = functools.cache(typing.get_type_hints)


@dataclasses.dataclass(frozen=True, slots=True)
class Format:
    name: str
    version: int


def to_json(result: Any, format: Format) -> str:
    fields = {"format": format.name, "version": format.version, **dataclasses.asdict(result)}
    return json.dumps(fields, indent=1, ensure_ascii=False) + "\n"


def load(cls: type[T], path: str | os.PathLike[str], format: Format) -> T:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise MeshwrightError(f"cannot read {path}: {error.strerror}", "check the path") from None
    return from_json(cls, data, format, str(path))


def from_json(cls: type[T], text: str | bytes, format: Format, name: str = "the text") -> T:
    again = "save it again from meshwright"
    try:
        fields = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise MeshwrightError(f"{name} is not whole JSON: {error}", again) from None
    if not isinstance(fields, dict) or fields.get("format") != format.name:
        raise MeshwrightError(f'{name} is not a "{format.name}" file', again)
    version = _read(int, fields.get("version"), f"{name}: version")
    if version != format.version:
        raise MeshwrightError(
            f"{name} has format version {version}, and this release reads {format.version}",
            "upgrade meshwright" if version > format.version else again,
        )
    return _read(cls, fields, f"{name}: $")


def _read(kind: Any, value: Any, where: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _read(parts[0], value, where)
    if origin is typing.Literal and value in parts:
        return value
    if origin is tuple and isinstance(value, list):
        return tuple(_read(parts[0], item, f"{where}[{n}]") for n, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _read(parts[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        found = {}
        for field in dataclasses.fields(kind):
            place = f"{where}.{field.name}"
            if field.name in value:
                found[field.name] = _read(_hints(kind)[field.name], value[field.name], place)
            elif field.default is dataclasses.MISSING:
                raise MeshwrightError(f"{place} is missing", "save it again from meshwright")
        return kind(**found)
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise MeshwrightError(f"{where} cannot be {value!r:.60}", "save it again from meshwright")
