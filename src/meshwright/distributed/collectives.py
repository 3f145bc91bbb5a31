"""Barriers, and sending any picklable value."""

import operator
import pickle
from collections.abc import Iterable
from typing import Any, TypeVar

from meshwright.distributed import arrays, pickling
from meshwright.distributed.call import SMALL_BYTES, Call
from meshwright.distributed.startup import require_job
from meshwright.model.errors import MeshwrightError

T = TypeVar("T")


def barrier(name: str = "barrier") -> None:
    """Return once every rank has called `barrier` with the same `name`."""
    if (job := require_job()) is None:
        return
    with Call(job, f"barrier({str(name)!r})") as call:
        if not call.wait(lambda: job.channel.meet(call.label)):
            call.exchange(None)
            job.channel.remember_barrier(call.label)


def allgather(value: T) -> tuple[T, ...]:
    """Every rank's `value`, by rank. Values may differ in type and shape.

    ```python
    hosts = distributed.allgather(socket.gethostname())
    ```
    """
    if (job := require_job()) is None:
        arrays.refuse_tracers("allgather", value)
        return (value,)
    with Call(job, "allgather()") as call:
        received = share(call, pickling.dumps("allgather", value), range(job.size))
    return _unpickle(received, job.size, value)


def gather(value: T, root: int = 0) -> tuple[T, ...] | None:
    """Every rank's `value`, by rank, on `root`. The other ranks get None."""
    if (job := require_job()) is None:
        check_root(root, 1)
        arrays.refuse_tracers("gather", value)
        return (value,)
    with Call(job, f"gather(root={root})") as call:
        is_root = job.rank == check_root(root, job.size)
        arrays.refuse_tracers("gather", value)
        data = b"" if is_root else pickling.dumps("gather", value)
        received = share(call, data, range(job.size) if is_root else ())
    return _unpickle(received, job.size, value) if is_root else None


def bcast(value: Any, *, root: int = 0) -> Any:
    """The `value` of `root`, on every rank. The other ranks may pass None.

    ```python
    config = distributed.bcast(load_config() if distributed.is_master() else None)
    ```

    A pytree whose structure cannot be pickled, such as a train state with an optimiser in it, is
    sent as its leaves. The other ranks must then pass a tree like it, which lends the structure.
    """
    return broadcast("bcast", value, root)


def broadcast(helper: str, value: Any, root: int) -> Any:
    if (job := require_job()) is None:
        check_root(root, 1)
        arrays.refuse_tracers(helper, value)
        return value
    with Call(job, f"{helper}(root={root})") as call:
        root = check_root(root, job.size)
        arrays.refuse_tracers(helper, value)
        data = pickling.dumps_tree(helper, value) if job.rank == root else b""
        received = share(call, data, [root])
    return value if job.rank == root else pickling.loads_tree(helper, received[root], like=value)


def mpi_any(value: Any) -> bool:
    """Whether `value` is true on any rank."""
    if (job := require_job()) is None:
        arrays.refuse_tracers("mpi_any", value)
        return bool(value)
    with Call(job, "mpi_any()") as call:
        if arrays.is_jax_array(value):
            arrays.require_local("mpi_any", value)
        return any(call.exchange(bool(value)))


def share(
    call: Call, data: bytes, wanted: Iterable[int], layout: dict[str, str] | None = None
) -> dict[int, Any]:
    """Offer `data`, and return the bytes of the other ranks in `wanted`."""
    small = len(data) <= SMALL_BYTES
    offers: list[Any] = call.exchange(data if small else len(data), layout)
    received = {rank: offers[rank] for rank in wanted if rank != call.rank}
    lengths = [offer if isinstance(offer, int) else 0 for offer in offers]
    if any(lengths):
        keep = [rank for rank in received if lengths[rank]]
        received |= call.bulk().gather(call.wait, b"" if small else data, lengths, keep)
    return received


def check_root(root: Any, size: int) -> int:
    if not (hasattr(root, "__index__") and 0 <= operator.index(root) < size):
        allowed = f"a rank from 0 to {size - 1}" if size > 1 else "0, the only rank"
        raise MeshwrightError(f"root is {root!r}, which is not a rank", f"pass {allowed}")
    return operator.index(root)


def _unpickle(received: dict[int, Any], size: int, own: T) -> tuple[T, ...]:
    return tuple(pickle.loads(received.pop(r)) if r in received else own for r in range(size))
