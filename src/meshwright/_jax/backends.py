"""Compilers for devices that are not there."""

import functools
import importlib
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax._src import config, xla_bridge
from jax._src.lib import xla_client
from jax.experimental import topologies

from meshwright._jax.extras import cuda_plugin, require_compiler
from meshwright.hardware.target import Target
from meshwright.model.errors import MeshwrightError

_GPU_MODELS = {"a100": "NVIDIA A100-SXM4-80GB", "h100": "NVIDIA H100 80GB HBM3"}


@functools.cache
def devices_for(target: Target) -> tuple[Any, ...]:
    """The devices of `target`. They can be compiled for, and on CPU also run on."""
    make = {"cpu": _cpus, "tpu": _tpus, "gpu": _gpus}[target.chip.platform]
    return tuple(make(target))


def attached_target(devices: Sequence[Any]) -> str:
    """A name for devices that are really there."""
    kind = "cpu" if devices[0].platform == "cpu" else devices[0].device_kind
    return f"{kind}:{len(devices)}"


def capacity_of(device: Any) -> int | None:
    """The memory that JAX may use on a device that is really there, where it says."""
    if device.platform == "cpu":
        return None
    try:
        return (device.memory_stats() or {}).get("bytes_limit")
    except jax.errors.JaxRuntimeError:  # another process's device, or one for compiling only
        return None


def _cpus(target: Target) -> list[Any]:
    return xla_client.make_cpu_client(num_devices=target.size).devices()


def _tpus(target: Target) -> list[Any]:
    require_compiler(target)
    options = {}
    if target.size < 4:  # libtpu assumes that a host has 2x2 chips
        options["chips_per_host_bounds"] = (*target.shape, 1)[:3]
    with _offline_libtpu():
        try:
            return topologies.get_topology_desc(str(target), "tpu", **options).devices
        except RuntimeError as error:
            raise MeshwrightError(
                f"libtpu cannot describe {target}: {str(error).splitlines()[0]}",
                "name a slice that Cloud TPU offers, such as v5e:4x4 or v5p:4x4x8",
            ) from None


@contextmanager
def _offline_libtpu() -> Iterator[None]:
    """Tell libtpu all that it would otherwise ask a metadata server, while it loads.

    Child processes must not inherit these: on a real TPU host they would be wrong.
    """
    defaults = {
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_LOG_DIR": "disabled",
    }
    wanted = {name: value for name, value in defaults.items() if name not in os.environ}
    wanted["TPU_SKIP_MDS_QUERY"] = "1"
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _gpus(target: Target) -> list[Any]:
    require_compiler(target)
    per_host = min(target.size, target.chip.per_host)
    if target.size % per_host:
        raise MeshwrightError(
            f"{target} is not a whole number of hosts with {per_host} GPUs each",
            f"ask for up to {per_host} GPUs, or a multiple of {per_host}",
        )
    _register_cuda()
    return topologies.get_topology_desc(
        platform="cuda",
        target_config=_gpu_description(target.chip.name),
        topology=f"1x{target.size // per_host}x{per_host}",
    ).devices


def _register_cuda() -> None:
    """Without a driver, the plugin registers only while CUDA is not among the platforms to start."""
    jax.devices()  # backends start once, so the plugin cannot spoil them afterwards
    if "cuda" in xla_bridge._topology_factories:
        return
    plugin, before = cuda_plugin(), config.jax_platforms.value
    assert plugin is not None
    config.update("jax_platforms", "cpu")
    try:
        importlib.import_module(f"jax_plugins.{plugin.parent.name}").initialize()
    finally:
        config.update("jax_platforms", before)


@functools.cache
def _gpu_description(chip: str) -> str:
    """XLA's own description of a GPU. The plugin embeds one per model, in its own schema."""
    plugin, model = cuda_plugin(), _GPU_MODELS.get(chip, chip)
    assert plugin is not None
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        at = data.find(f'device_description_str: "{model}"'.encode())
        start = data.rfind(b"gpu_device_info {", 0, max(at, 0))
        if start < 0:
            raise MeshwrightError(
                f"the installed CUDA plugin has no description of {model!r}",
                "choose a100 or h100, with the plugin of a supported JAX release",
            )
        return data[start : data.find(b"\0", at)].decode()
