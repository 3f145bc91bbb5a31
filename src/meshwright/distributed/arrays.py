"""What the helpers need to know about JAX arrays. None of it imports JAX for a plain value."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from meshwright._jax.distributed import jax_imported, tracing
from meshwright.distributed import stacks, startup
from meshwright.distributed.errors import name_ranks
from meshwright.model.errors import MeshwrightError

_INSIDE_JIT = {
    "mpi_sum_jax": "use jnp.sum over a sharded axis, or jax.lax.psum inside jax.shard_map",
    "mpi_mean_jax": "use jnp.mean over a sharded axis, or jax.lax.pmean inside jax.shard_map",
    "mpi_any": "use jnp.any over a sharded axis, or jax.lax.pmax inside jax.shard_map",
    "bcast": "index the sharded array, or use jax.lax.psum of a masked value inside jax.shard_map",
    "assert_same": "compare jax.lax.pmax with jax.lax.pmin inside jax.shard_map",
}
_REPLICATE = "use a replicated out_shardings, or jax.lax.all_gather inside jax.shard_map"


def is_jax_array(value: Any) -> bool:
    """True for typed PRNG keys and tracers too."""
    return jax_imported() and isinstance(value, sys.modules["jax"].Array)


def is_key(array: Any) -> bool:
    import jax

    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def type_of(array: Any) -> str:
    """As "float32[8,4]"."""
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def refuse_tracers(helper: str, value: Any) -> None:
    if tracing():
        import jax

        for leaf in jax.tree.leaves(value):
            refuse_tracer(helper, leaf)


def refuse_tracer(helper: str, leaf: Any) -> None:
    if isinstance(leaf, sys.modules["jax"].core.Tracer):
        raise MeshwrightError(
            f"{helper}() got a tracer: it runs on the host, outside jit, grad and vmap",
            f"call it on the function's result; inside jit, {_INSIDE_JIT.get(helper, _REPLICATE)}",
            stacks.call_site(sys._getframe()),
        )


def is_whole_here(array: Any) -> bool:
    return array.is_fully_addressable or (
        array.is_fully_replicated and bool(array.sharding.addressable_devices)
    )


def require_local(helper: str, array: Any, path: str = "") -> None:
    """Make sure that this process can read all of a JAX array, and without an endless wait."""
    refuse_tracer(helper, array)
    if array.is_fully_addressable:
        return
    if not is_whole_here(array):
        holders = name_ranks({device.process_index for device in array.sharding.device_set})
        raise MeshwrightError(
            f"{helper}() got {f'{path}, ' if path else ''}a {type_of(array)} array that is "
            f"sharded over {holders}, so this rank has no value of its own",
            "use safe_replicate_for_io(x) for the whole array, jnp.sum(x) to reduce it, or "
            "x.addressable_data(0) for a local shard",
            stacks.call_site(sys._getframe()),
        )
    await_array(helper, array)


def await_array(helper: str, array: Any) -> None:
    """Wait, under the timeout, for an array that other ranks are helping to compute."""
    if array.is_fully_addressable or (job := startup.current_job()) is None:
        return
    if is_key(array) or not array.is_ready():
        job.wait(f"{helper}()", array.block_until_ready)


@contextlib.contextmanager
def exactly() -> Iterator[None]:
    """Inside, arrays are put on devices at once and 64-bit ones keep their width."""
    import jax

    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        yield
