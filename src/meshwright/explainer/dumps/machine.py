"""What a dump was compiled for."""

import math
import re
from dataclasses import dataclass
from typing import Any

from meshwright.explainer.dumps.files import read_text
from meshwright.explainer.dumps.folder import Entry
from meshwright.hardware.chips import CHIPS
from meshwright.hardware.target import Target
from meshwright.hlo.graph import instructions_of
from meshwright.model.errors import MeshwrightError

_TPUS = {"v4": "v4", "v5 lite": "v5e", "v5": "v5p", "v5p": "v5p", "v6 lite": "v6e", "v6e": "v6e"}
# Both are found alike in a proto and in its text.
_TPU_KIND = re.compile(r"TPU (v?\d+[a-z]?(?: lite)?)")
_GPU_KIND = re.compile(r'^device_description_str: "([ -~]+)"', re.MULTILINE)
_GPU_MEMORY = re.compile(r"^\s*device_memory_size: (\d{1,18})$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Machine:
    """`capacity` is None on CPU, and where the dump does not name a chip that we know."""

    platform: str
    name: str
    devices: int
    capacity: int | None


def machine_of(entry: Entry, module: Any, target: Target | None) -> Machine:
    """`target` stands in for a chip that the dump does not name, and must agree with the rest."""
    platform, devices = _platform(module), _devices(module)
    kind, capacity = _chip(entry, platform)
    name = f"{kind}:{devices}"
    if target is None:
        return Machine(platform, name, devices, capacity)
    if target.chip.platform != platform or devices not in (1, target.size):
        raise MeshwrightError(
            f"the dump was compiled for {name}, and cannot be compiled again for {target}",
            "leave the target out, or explain the program itself for that target",
        )
    return Machine(platform, str(target), devices, target.chip.memory_bytes)


def _platform(module: Any) -> str:
    """Only TPU layouts have tiles, and only the GPU's scheduler names what it has placed."""
    for proto in instructions_of(module):
        if proto.shape.layout.tiles:
            return "tpu"
        if proto.metadata.scheduling_name or b"operation_queue_id" in proto.config:
            return "gpu"
    return "cpu"


def _devices(module: Any) -> int:
    if count := module.devices.replicas * module.devices.partitions:
        return count
    # A proto has no device assignment where the compiler gave up, but it has its shardings.
    for sharding in (*module.parameter_shardings, *module.result_sharding.elements):
        sizes = sharding.tiles or [axis.size for axis in sharding.named.mesh.axes]
        count = max(count, math.prod(sizes))
    return count or 1


def _chip(entry: Entry, platform: str) -> tuple[str, int | None]:
    if platform == "tpu" and (file := entry.beside("/topology.textproto", "/topology.pb")):
        if found := _TPU_KIND.search(read_text(file)):
            chip = CHIPS.get(_TPUS.get(found[1], ""))
            return (chip.name, chip.memory_bytes) if chip else (found[0], None)
    elif platform == "gpu" and (file := entry.beside(".gpu_target_config.pbtxt")):
        text = read_text(file)
        kind, memory = _GPU_KIND.search(text), _GPU_MEMORY.search(text)
        return kind[1] if kind else platform, int(memory[1]) if memory else None
    return platform, None
