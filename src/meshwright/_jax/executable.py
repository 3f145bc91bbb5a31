"""Run the real compiler, and take what it knows out of the executable."""

import importlib.metadata
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import pxla
from jax._src.lib import xla_client

from meshwright._jax.lowering import Lowered
from meshwright.model.errors import MeshwrightError


@dataclass(frozen=True, slots=True)
class Compiled:
    """What the compiler produced, as serialized protos.

    Either `dump` holds the module and its buffer assignment, or `module` and `assignment` do.
    `peak_bytes` is None where the compiler gives no figure to trust. `out_of_memory` is its
    complaint, where it gave up.
    """

    platform: str
    compiler: str
    module: bytes = b""
    assignment: bytes = b""
    dump: bytes = b""
    peak_bytes: int | None = None
    out_of_memory: str | None = None


def compile_lowered(lowered: Lowered) -> Compiled:
    platform = lowered.devices[0].platform
    name = _compiler_name(platform)
    if platform != "tpu":
        executable = _compile(lowered, {})
        memory = executable.get_compiled_memory_stats()
        return Compiled(
            platform,
            name,
            module=executable.hlo_modules()[0].as_serialized_hlo_module_proto(),
            assignment=memory.serialized_buffer_assignment_proto,
            # CPU's figure can leave out temporaries.
            peak_bytes=None if platform == "cpu" else memory.peak_memory_in_bytes or None,
        )
    # A TPU executable has no buffer assignment, and a program that does not fit has no executable.
    # A dump has both.
    with tempfile.TemporaryDirectory(prefix="meshwright-") as folder:
        peak = complaint = None
        try:
            executable = _compile(lowered, {"xla_dump_to": folder, "xla_dump_hlo_as_proto": True})
            peak = executable.get_compiled_memory_stats().peak_memory_in_bytes or None
        except MeshwrightError as error:
            if not re.search(r"RESOURCE_EXHAUSTED.*hbm", error.message, re.IGNORECASE):
                raise
            complaint = error.message
        dumps = list(Path(folder).glob("*.after_optimizations.hlo.pb"))
        if not dumps:
            raise MeshwrightError(
                complaint or "the TPU compiler wrote no dump of the program",
                "shard the largest arrays over more devices" if complaint else "check XLA_FLAGS",
            )
        dump = max(dumps, key=lambda file: file.stat().st_size).read_bytes()
    return Compiled(platform, name, dump=dump, peak_bytes=peak, out_of_memory=complaint)


def _compile(lowered: Lowered, extra: dict[str, Any]) -> Any:
    """Goes round JAX's persistent cache, whose keys ignore the source lines that we need."""
    lowering, devices = lowered.inner, lowered.devices
    facts, module, backend = lowering.compile_args, lowering.stablehlo(), devices[0].client
    free = pxla.get_prop_to_input_output(
        facts["in_shardings"], facts["out_shardings"], len(facts["ordered_effects"])
    )
    settings = dict(lowering._compiler_options_kvs) | extra
    options = pxla.create_compile_options(
        module, facts["tuple_args"], *free, backend, np.array(devices), settings
    )
    try:
        return compiler.backend_compile_and_load(
            backend, module, xla_client.DeviceList(devices), options, facts["host_callbacks"]
        )
    except jax.errors.JaxRuntimeError as error:
        raise MeshwrightError(
            f"the {devices[0].platform.upper()} compiler refused the program: {error}",
            "the same error awaits on that hardware; another target may accept the program",
        ) from None


def _compiler_name(platform: str) -> str:
    parts = [f"jax {jax.__version__}"]
    if platform == "tpu":
        parts += [f"libtpu {d.version}" for d in importlib.metadata.distributions(name="libtpu")]
    return f"XLA:{platform.upper()} ({', '.join(parts)})"
