"""One file of a dump as a module, or the reason why it is not one."""

import re
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from meshwright.hlo.schema import new, parse
from meshwright.hlo.text import TextError, read_module
from meshwright.model.errors import MeshwrightError
from meshwright.model.files import decode, unreadable
from meshwright.model.units import format_bytes

LARGEST_FILE = 2**30
HOW_TO_DUMP = "run the program with XLA_FLAGS=--xla_dump_to=FOLDER, and name that folder"
COPY_AGAIN = "copy it again, once the job that writes it has finished compiling"

_HEAD = 2**16
_HLO = re.compile(r"\s*HloModule ")
_PACKED = {
    b"\x1f\x8b": ("gzip", "gunzip, or tar -xf"),
    b"PK\x03\x04": ("zip", "unzip"),
    b"\x28\xb5\x2f\xfd": ("zstd", "unzstd"),
    b"\xfd7zXZ": ("xz", "unxz"),
    b"BZh": ("bzip2", "bunzip2"),
}
_NOT_COMPILED = "StableHLO, which no compiler has partitioned or optimised yet"
_FOREIGN_TEXT = {
    r"(?m)^ *(module\b.*\{$|func\.func |#loc\d* =)": _NOT_COMPILED,
    r"\A\s*\{ lambda ": "a jaxpr, not compiled HLO",
    r"\A(BufferAssignment:|Memory Space:)": "only a description of a module's memory",
    r"(?i)\A\s*(<!doctype|<html|digraph )": "a drawing or web page, not HLO",
    r"\Aversion https://git-lfs": "a Git LFS pointer, not the file that it stands for",
    r'\A\s*[{\[]\s*["{]': "JSON, not HLO",
}


def read_bytes(file: Path) -> bytes:
    try:
        if (size := file.stat().st_size) > LARGEST_FILE:
            raise MeshwrightError(
                f"{file} is {format_bytes(size)}, and the limit for one file of a dump is "
                f"{format_bytes(LARGEST_FILE)}",
                "dump again without --xla_dump_large_constants, and pass large arrays as "
                "arguments instead of closing over them",
            )
        return file.read_bytes()
    except OSError as error:
        raise unreadable(file, error) from None


def read_text(file: Path) -> str:
    return _decode(read_bytes(file))


def read_dump(file: Path) -> Any:
    """The `Dump` in a file of text or proto, whatever its name."""
    data = read_bytes(file)
    head = _decode(data[:_HEAD])
    if _HLO.match(head):
        return new("Dump", module=_from_text(file, _decode(data)))
    if dump := _from_proto(data):
        return dump
    what, fix = _foreign(data, head)
    raise MeshwrightError(f"{file} is {what}", fix)


def _decode(data: bytes) -> str:
    text = decode(data, "replace")
    return "\n".join(line.rstrip(" \t") for line in re.split(r"\r\n?|\n", text))


def _from_text(file: Path, text: str) -> Any:
    try:
        return read_module(text)
    except TextError as error:
        if error.cut_off:
            message = f"{file} is cut off at line {error.line:,}, before the module ends"
            raise MeshwrightError(message, COPY_AGAIN) from None
        raise MeshwrightError(
            f"{file} is damaged at line {error.line:,}: {error}",
            f"{COPY_AGAIN}. If it is whole, a later XLA wrote it: add --xla_dump_hlo_as_proto",
        ) from None


def _from_proto(data: bytes) -> Any:
    """XLA dumps a module with its buffers. `as_serialized_hlo_module_proto` gives it bare."""
    for message in ("Dump", "Module"):
        try:
            found = parse(message, data)
        except DecodeError:
            continue
        dump = found if message == "Dump" else new("Dump", module=found)
        if any(computation.instructions for computation in dump.module.computations):
            return dump
    return None


def _foreign(data: bytes, head: str) -> tuple[str, str]:
    """What a file is that holds no module, and what to do."""
    if not head.strip() and len(data) <= _HEAD:
        return "empty", COPY_AGAIN
    for magic, (kind, tool) in _PACKED.items():
        if data.startswith(magic):
            return f"compressed with {kind}", f"unpack it first, with {tool}"
    if data[257:262] == b"ustar":
        return "a tar archive", "unpack it first, with tar -xf"
    if data.startswith(b"ML\xefR"):
        return _NOT_COMPILED, HOW_TO_DUMP
    # A proto opens with the module's name: at once, or after the length of the whole module.
    if re.match(rb"\n([\x80-\xff]{0,4}[\x00-\x7f]\n)?[\x01-\x7f][\w.<>-]+\x12", data):
        return "an HLO proto that is cut off or damaged", COPY_AGAIN
    for pattern, what in _FOREIGN_TEXT.items():
        if re.search(pattern, head):
            return what, HOW_TO_DUMP
    return "neither HLO text nor an HLO proto, nor is it a .py script", HOW_TO_DUMP
