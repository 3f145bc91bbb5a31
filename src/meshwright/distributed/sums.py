"""Sums and means of pytrees over the ranks."""

from typing import Any

from meshwright.distributed import arrays
from meshwright.distributed.call import Call
from meshwright.distributed.startup import require_job
from meshwright.model.errors import MeshwrightError


def mpi_sum_jax(x: Any, *, token: Any = None, communicator: Any = None) -> tuple[Any, Any]:
    """The leaf-by-leaf sum of a pytree over all ranks, and `token` unchanged.

    ```python
    totals, _ = distributed.mpi_sum_jax({"loss": loss, "examples": len(batch)})
    ```

    Ranks are added in order, so all get the same bits. A leaf comes back as what it was: a JAX
    array, a NumPy array or a Python number. Booleans and short integers widen to 32 bits.
    """
    return _reduce("mpi_sum_jax", x, communicator, mean=False), token


def mpi_mean_jax(x: Any, *, token: Any = None, communicator: Any = None) -> tuple[Any, Any]:
    """Like `mpi_sum_jax`, divided by the number of ranks. Integers become floats."""
    return _reduce("mpi_mean_jax", x, communicator, mean=True), token


def _reduce(helper: str, tree: Any, communicator: Any, mean: bool) -> Any:
    if (job := require_job()) is None:
        arrays.refuse_tracers(helper, tree)
        return tree
    from meshwright.distributed.packing import Packed

    with Call(job, f"{helper}()") as call:
        if hasattr(communicator, "Get_size") and communicator.Get_size() != job.size:
            raise MeshwrightError(
                f"{helper}() reduces over all {job.size} ranks, but the communicator has "
                f"{communicator.Get_size()}",
                "for a group of ranks, use jax.lax.psum over a mesh axis inside jax.shard_map",
            )
        packed = Packed(helper, tree, mean)
        packed.reduce(call)
    return packed.unpack()
