"""Give a script the devices of a target, whatever it asks JAX for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import jax
from jax._src import xla_bridge

from meshwright.hardware.target import Target
from meshwright.model.errors import MeshwrightError

_PLATFORM_NAMES = {"cpu": (), "tpu": ("tpu",), "gpu": ("gpu", "cuda")}


@contextmanager
def posing_as(target: Target | None) -> Iterator[None]:
    """Give the script as many CPU devices as `target` has, in one process, whatever it asks for."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(jax.distributed, "initialize", lambda *a, **k: None))
        if target:
            _simulate(target)
            update, backend = jax.config.update, xla_bridge.get_backend

            def update_unless_ours(name: str, value: Any) -> None:
                if name not in ("jax_num_cpu_devices", "jax_platforms", "jax_platform_name"):
                    update(name, value)

            def backend_or_cpu(platform: Any = None) -> Any:
                return backend(
                    None if platform in _PLATFORM_NAMES[target.chip.platform] else platform
                )

            stack.enter_context(mock.patch.object(jax.config, "update", update_unless_ours))
            stack.enter_context(mock.patch.object(xla_bridge, "get_backend", backend_or_cpu))
        yield


def _simulate(target: Target) -> None:
    if not xla_bridge.backends_are_initialized():
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", target.size)
    elif jax.device_count() != target.size:
        raise MeshwrightError(
            f"JAX has already started with {jax.device_count()} devices, not {target.size}",
            "run the meshwright command in a process of its own",
        )
