"""The call stacks that a module records for its instructions."""

from typing import Any

from meshwright.model.source import Source


def call_stack(module: Any, frame_id: int) -> list[Source]:
    """The frames of an instruction, innermost first. Ids count from 1, and 0 means none."""
    table, stack, seen = module.frames, [], set()
    # A root may be its own parent.
    while 0 < frame_id <= len(table.frames) and frame_id not in seen:
        seen.add(frame_id)
        frame = table.frames[frame_id - 1]
        location = table.locations[frame.location_id - 1]
        stack.append(Source(table.files[location.file_id - 1], location.line))
        frame_id = frame.parent_id
    return stack
