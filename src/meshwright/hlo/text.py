"""HLO text, read into the proto that XLA would have dumped in its place.

XLA's own parser cannot serve here. It refuses the text of a later release (jaxlib 0.10 does not
know `%tuple#5`), and on some damaged input it aborts the process. It is the tests' oracle instead.
"""

import itertools
import re
from typing import Any

from meshwright.hlo.attributes import READERS, aliases
from meshwright.hlo.schema import new
from meshwright.hlo.shape import ELEMENT_TYPES
from meshwright.hlo.syntax import GROUP, ITEM, STRING, fill_shape, items, numbers, unquote

_NAME = r"%?([\w.\-]++)"
_HEADER = re.compile(rf"\s*+HloModule {_NAME}")
_TABLE = re.compile(r"\s*+(FileNames|FunctionNames|FileLocations|StackFrames)\n")
_ROW = re.compile(rf"\d++ ({STRING}|\{{[^}}\n]*+\}})\n")
_COMPUTATION = re.compile(rf"\s*+(ENTRY )?{_NAME} (?:[^\n]* )?\{{\n")
_INSTRUCTION = re.compile(rf"\s*+(ROOT )?{_NAME} = (\w*+(?:{GROUP})++) ([\w\-]++)(?=\()({GROUP})")
# The comma before a mesh's `device_ids` does not end the value.
_ATTRIBUTE = re.compile(rf", ([\w\-]++)=({ITEM}(?:, device_ids={ITEM})?)")
_CLOSE = re.compile(r"\s*+\}[^\n]*+")
_END = re.compile(r"\s*+\Z")
_CALLED = (
    "calls", "body", "condition", "true_computation", "false_computation", "branch_computations",
    "to_apply",
)  # fmt: skip
_LITERALS = {ELEMENT_TYPES[name]: f"{name}s" for name in ("s32", "s64", "u32", "u64")}


class TextError(ValueError):
    """`cut_off` tells text that stops too soon from text that is wrong at `line`."""

    def __init__(self, reason: str, line: int, cut_off: bool) -> None:
        super().__init__(reason)
        self.line, self.cut_off = line, cut_off


def read_module(text: str) -> Any:
    """The `Module` that `text` describes. Lines end in a bare newline, with no space before."""
    reader = _Reader(text)
    try:
        reader.read()
    except (ValueError, LookupError, RecursionError) as error:
        reason = f"{error} is used, but not defined" if type(error) is KeyError else str(error)
        line = text.count("\n", 0, len(text) - len(text[reader.statement :].lstrip())) + 1
        closed = re.compile(r"^ *\}", re.MULTILINE).search(text, reader.at)
        raise TextError(reason, line, cut_off=not closed and not reader.module.entry_id) from None
    return reader.module


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self.statement = 0  # where the one being read begins
        self.module = new("Module")
        self.ids = itertools.count(1)
        self.computations: dict[str, int] = {}
        self.shapes: dict[str, Any] = {}
        # Of the computation being read:
        self.computation: Any = None
        self.defined: dict[str, Any] = {}

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        self.statement = self.at
        if not (found := self.take(pattern)):
            rest = self.text[self.at : self.at + 200].strip().partition("\n")[0]
            raise ValueError(f"expected {what}, and found {rest[:60]!r}")
        return found

    def attributes(self) -> dict[str, str]:
        found = {}
        while attribute := self.take(_ATTRIBUTE):
            found[attribute[1]] = attribute[2].rstrip()
        return found

    def read(self) -> None:
        self.module.name = self.expect(_HEADER, "HloModule")[1]
        header = self.attributes()
        self.read_header(header)
        while table := self.take(_TABLE):
            while row := self.take(_ROW):
                self.read_row(table[1], row[1])
        while not (self.module.entry_id and self.take(_END)):
            self.read_computation(scheduled=header.get("is_scheduled") == "true")

    def read_header(self, header: dict[str, str]) -> None:
        module = self.module
        module.devices.replicas = int(header.get("replica_count", 1))
        module.devices.partitions = int(header.get("num_partitions", 1))
        for output, number, part in aliases(header.get("input_output_alias", "")):
            module.aliases.entries.add(
                output_index=output, parameter_number=number, parameter_index=part
            )
        for donor in items(header.get("buffer_donor", "")):
            number, *part = numbers(donor)
            module.donors.entries.add(parameter_number=number, parameter_index=part)
        for pair in items(header.get("frontend_attributes", "")):
            key, _, value = pair.partition("=")
            module.attributes.entries.add(key=key, value=value)

    def read_row(self, table: str, row: str) -> None:
        frames = self.module.frames
        if table == "FileNames":
            frames.files.append(unquote(row))
        elif table == "FileLocations":
            file, _, line, *_ = numbers(row)
            frames.locations.add(file_id=file, line=line)
        elif table == "StackFrames":
            location, parent = numbers(row)
            frames.frames.add(location_id=location, parent_id=parent - 1)  # printed one too high

    def read_computation(self, *, scheduled: bool) -> None:
        entry, name = self.expect(_COMPUTATION, "a computation").groups()
        self.computation = computation = self.module.computations.add(name=name, id=next(self.ids))
        self.defined = {}
        while not self.take(_CLOSE):
            self.read_instruction()
        computation.root_id = computation.root_id or computation.instructions[-1].id
        self.computations[name] = computation.id
        if scheduled:  # then the text lists instructions in the order in which they run
            listed = self.module.schedule.entries.add(computation_id=computation.id)
            listed.sequence.ids.extend(proto.id for proto in computation.instructions)
        if entry:
            self.module.entry_id = computation.id

    def read_instruction(self) -> None:
        root, name, shape, opcode, inside = self.expect(_INSTRUCTION, "an instruction").groups()
        attributes = self.attributes()
        given = [] if opcode in ("parameter", "constant") else items(inside)
        operands = [self.operand(item.rpartition(" ")[2].removeprefix("%")) for item in given]
        proto = self.add(name, opcode, self.shape(shape), operands)
        if root:
            self.computation.root_id = proto.id
        if opcode == "parameter":
            proto.parameter_number = int(inside[1:-1])
        elif opcode == "constant":
            _fill_literal(proto, inside)
        for key, value in attributes.items():
            if key in READERS:
                READERS[key](proto, value)
        for key in filter(attributes.__contains__, _CALLED):
            names = items(attributes[key]) if key == "branch_computations" else [attributes[key]]
            proto.called_ids.extend(self.computations[n.removeprefix("%")] for n in names)
        if _is_abbreviated(opcode, shape):
            self.wrap(proto, operands)
        elif opcode.endswith(("-update", "-done")) and operands[0].opcode.startswith("async-"):
            proto.opcode = "async-" + opcode.rpartition("-")[2]

    def add(self, name: str, opcode: str, shape: Any, operands: list[Any]) -> Any:
        ids = [operand.id for operand in operands]
        self.defined[name] = proto = self.computation.instructions.add(
            name=name, opcode=opcode, id=next(self.ids), shape=shape, operand_ids=ids
        )
        return proto

    def operand(self, name: str) -> Any:
        """`t#2` is short for a `get-tuple-element` that is not printed."""
        whole, mark, index = name.rpartition("#")
        if mark and name not in self.defined:
            parent = self.operand(whole)
            element = parent.shape.elements[int(index)]
            self.add(name, "get-tuple-element", element, [parent]).tuple_index = int(index)
        return self.defined[name]

    def shape(self, text: str) -> Any:
        if text not in self.shapes:
            self.shapes[text] = new("Shape")
            fill_shape(self.shapes[text], text)
        return self.shapes[text]

    def wrap(self, start: Any, operands: list[Any]) -> None:
        """Spell out an `async-start`, whose computation holds only the operation."""
        inner = self.module.computations.add(name=start.name, id=next(self.ids))
        for n, operand in enumerate(operands):
            inner.instructions.add(
                opcode="parameter", id=next(self.ids), shape=operand.shape, parameter_number=n
            )
        parameters, work = [proto.id for proto in inner.instructions], inner.instructions.add()
        work.CopyFrom(start)
        work.name, work.opcode = "", start.opcode.removesuffix("-start")
        work.shape.CopyFrom(start.shape.elements[1])
        work.operand_ids[:] = parameters
        inner.root_id = work.id = next(self.ids)
        start.opcode, start.called_ids[:] = "async-start", [inner.id]


def _is_abbreviated(opcode: str, shape: str) -> bool:
    """`as_text()` writes `X-start` for an `async-start` around X, whose result opens with the
    tuple of its operands. For most operations, both forms read alike."""
    return opcode in ("fusion-start", "call-start", "all-reduce-start") and shape.startswith("((")


def _fill_literal(constant: Any, text: str) -> None:
    """Only a lone integer matters: it may be the bound of a loop."""
    field = _LITERALS.get(constant.shape.element_type)
    if field and all(size == 1 for size in constant.shape.dimensions):
        literal = new("Literal")
        getattr(literal, field).extend(numbers(text))
        constant.literal = literal.SerializeToString()
