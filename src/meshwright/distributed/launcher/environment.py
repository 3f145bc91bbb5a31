"""The variables with which each rank starts: its devices, and its timeouts."""

import math
import os
import shutil
import subprocess

from meshwright._jax.extras import cuda_plugin
from meshwright.distributed import timeouts
from meshwright.distributed.clusters import LOOPBACK, visible_gpus
from meshwright.model.errors import MeshwrightError
from meshwright.model.units import plural

_XLA_TIMEOUT = "--xla_cpu_collective_timeout_seconds"
_LONGEST_XLA_TIMEOUT = 2**20


def for_ranks(size: int, devices: int | None, timeout: float | None) -> list[dict[str, str]]:
    """Each rank's environment. `devices` is per process."""
    shared = dict(os.environ, PYTHONUNBUFFERED="1")
    if devices is not None:
        shared["JAX_NUM_CPU_DEVICES"] = str(devices)
    if timeout is not None:
        shared[timeouts.VARIABLE] = str(timeout)
    seconds = timeouts.parse_seconds(
        shared.get(timeouts.VARIABLE) or math.inf, name=timeouts.VARIABLE
    )
    if seconds < _LONGEST_XLA_TIMEOUT and _XLA_TIMEOUT not in shared.get("XLA_FLAGS", ""):
        # This covers the program's own collectives. Ours explain more, so theirs expires later.
        flag = f"{_XLA_TIMEOUT}={math.ceil(seconds) + 1}"
        shared["XLA_FLAGS"] = f"{shared.get('XLA_FLAGS', '')} {flag}".strip()
    if shared.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:
        bypass = shared.get("no_grpc_proxy") or shared.get("no_proxy")
        shared["no_grpc_proxy"] = f"{bypass},{LOOPBACK}" if bypass else LOOPBACK
    if gpus := usable_gpus():
        return [shared | {"CUDA_VISIBLE_DEVICES": ",".join(s)} for s in split(gpus, size, devices)]
    return [shared] * size


def split(gpus: list[str], size: int, devices: int | None) -> list[list[str]]:
    each = devices or len(gpus) // size
    if not 0 < each * size <= len(gpus):
        raise MeshwrightError(
            f"{plural(size, 'process', 'processes')} with {plural(each or 1, 'GPU')} each need "
            f"{(each or 1) * size}, and {len(gpus)} can be seen",
            "ask for fewer, or set JAX_PLATFORMS=cpu to use simulated devices",
        )
    return [gpus[rank * each : (rank + 1) * each] for rank in range(size)]


def usable_gpus() -> list[str]:
    """The NVIDIA GPUs that JAX would use here, as `CUDA_VISIBLE_DEVICES` names them."""
    platforms = os.environ.get("JAX_PLATFORMS", "")
    if not (cuda_plugin() if not platforms else {"cuda", "gpu"} & set(platforms.split(","))):
        return []
    if (visible := visible_gpus()) is not None:
        return visible
    if shutil.which("nvidia-smi") is None:
        return []
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MeshwrightError(
            f"cannot list the GPUs: {error}", "set CUDA_VISIBLE_DEVICES, or JAX_PLATFORMS=cpu"
        ) from None
    count = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    return [str(index) for index in range(count)]
