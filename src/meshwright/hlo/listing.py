"""The two files in which a text dump describes memory."""

import re
from typing import Any

from meshwright.hlo.buffers import in_main_memory
from meshwright.hlo.graph import entry_of, instructions_of
from meshwright.hlo.schema import new
from meshwright.hlo.syntax import numbers

_ALLOCATION = re.compile(r"allocation (\d+): size (\d+),(.*):")
_VALUE = re.compile(
    r" value: <(\d+) ([\w.\-]+)(?:\{([\d,]*)\})?[^>]*+> \(size=(\d+),offset=(\d+)\): "
)
_SPACE = re.compile(r"^Memory Space: .*\(color=(\d+)\)\nTotal bytes: (\d+) ", re.MULTILINE)


def read_assignment(text: str, module: Any, platform: str, total: int | None) -> Any:
    """`*-buffer-assignment.txt` as an `Assignment`. Raises ValueError unless it is all there.

    The file has no last line to show that it is whole, so it is held against the module, and
    against the `total` of the memory report.
    """
    if not text.startswith("BufferAssignment:\n"):
        raise ValueError("it is not a buffer assignment")
    if not text.endswith("\n"):
        raise ValueError("it is cut off")
    ids = {proto.name: proto.id for proto in instructions_of(module)}
    assignment, placed = new("Assignment"), set()
    for number, line in enumerate(text.split("\n")[1:], 2):
        if not line:  # older releases go on with statistics
            break
        if found := _ALLOCATION.fullmatch(line):
            _add_allocation(assignment, int(found[1]), int(found[2]), found[3])
        elif (found := _VALUE.match(line)) and assignment.allocations:
            value, name, index, size, offset = found.groups()
            placed.add(name)
            held = assignment.allocations[-1].assigned
            held.add(buffer_id=int(value), offset=int(offset), size=int(size))
            position = assignment.buffers.add(id=int(value)).defined_at
            # Text that abbreviates asynchronous operations lacks the instructions inside them.
            position.instruction_id = ids.get(name, 0)
            position.index.extend(numbers(index or ""))
        else:
            raise ValueError(f"line {number:,} is damaged")
    for proto in entry_of(module).instructions:
        if proto.opcode in ("parameter", "fusion", "copy") and proto.name not in placed:
            raise ValueError(f"it has no place for {proto.name}: it is cut off, or of another run")
    main = [each for each in assignment.allocations if in_main_memory(each.color, platform)]
    shared = sum(each.size for each in main if not each.thread_local)
    if total not in (None, shared, sum(each.size for each in main)):  # as releases count it
        raise ValueError("it does not add up to the memory report's total")
    return assignment


def _add_allocation(assignment: Any, index: int, size: int, marks: str) -> None:
    color = re.search(r" color (\d+)", marks)
    assignment.allocations.add(
        index=index,
        size=size,
        color=int(color[1]) if color else 0,
        is_parameter=" parameter " in marks,
        is_constant=" constant" in marks,
        live_out=" maybe-live-out" in marks,
        thread_local=" thread-local" in marks,
    )


def reported_bytes(text: str, platform: str) -> int | None:
    """The total of the device's main memory in `*-memory-usage-report.txt`."""
    spaces = _SPACE.findall(text)
    sizes = [int(size) for color, size in spaces if in_main_memory(int(color), platform)]
    return sum(sizes) if sizes else None
