"""One collective call: the ranks agree on what they are doing before any data is used."""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from meshwright.distributed import errors, stacks
from meshwright.distributed.errors import DistributedError
from meshwright.distributed.job import Job
from meshwright.distributed.trouble import Trouble
from meshwright.model.errors import MeshwrightError
from meshwright.model.source import Source

if TYPE_CHECKING:
    from meshwright.distributed.bulk import Bulk

T = TypeVar("T")

# Every rank reads what the service carries, so above this XLA's collectives are faster.
SMALL_BYTES = 16 * 1024


class _Message(NamedTuple):
    label: str
    layout: bytes
    site: tuple[str, int] | None
    payload: object
    failure: str

    @property
    def place(self) -> str:
        return self.label + (f" at {Source(*self.site)}" if self.site else "")


class Call:
    """A context in which this rank makes the call that `label` describes.

    A disagreement, or an exception before the first round, raises on every rank and leaves them in
    step. An exception after it ends the job, since the others may be inside a collective.
    """

    def __init__(self, job: Job, label: str) -> None:
        self.job, self.label = job, label
        self.rank, self.size = job.rank, job.size
        self._frame = sys._getframe(1)
        self._begun = False

    def __enter__(self) -> "Call":
        if self.job.pid != os.getpid():
            raise MeshwrightError(
                f"{self.label} was called in a forked child of rank {self.rank}",
                "call it in the rank's own process",
            )
        if not self.job.busy.acquire(blocking=False):
            raise MeshwrightError(
                f"{self.label} was called while another call is in progress on rank {self.rank}",
                "calls are matched by their order, so make them from one thread, and not from a "
                "signal handler",
            )
        self.job.calls += 1
        self.job.watchdog.call_in_progress = self.job.calls
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        job = self.job
        try:
            if error is None:
                return
            if isinstance(error, DistributedError):
                error.__traceback__ = None  # the cause is on another rank, not in our frames
            elif not isinstance(error, Exception):
                job.interrupted = Trouble(f"rank {self.rank} was interrupted in {self.label}")
            elif self._begun:
                job.fail(Trouble(stacks.describe_failure(self.rank, error)))
            else:
                excuse = self._encode(b"", None, errors.headline(error))
                job.channel.forget_barriers()
                self.wait(lambda: job.channel.post(excuse))
        finally:
            job.watchdog.call_in_progress = None
            job.busy.release()

    def wait(self, function: Callable[[], T]) -> T:
        return self.job.wait(self.label, function)

    def exchange(self, payload: T, layout: dict[str, str] | None = None) -> list[T]:
        """Every rank's small `payload`, once all prove to be in this call with the same `layout`.

        `layout` maps the paths of the arguments to their types.
        """
        digest = hashlib.sha256(repr(layout).encode()).digest()[:16] if layout else b""
        messages = self._round(self._encode(digest, payload))
        if any(m.failure or (m.label, m.layout) != (self.label, digest) for m in messages):
            self.job.channel.forget_barriers()
            raise DistributedError(self._explain(messages, layout or {}))
        return [message.payload for message in messages]  # type: ignore[misc]

    def bulk(self) -> "Bulk":
        """XLA's collectives. Every rank must ask at the same point, after a round."""
        from meshwright.distributed.bulk import Bulk, first_device

        if self.job.bulk is None:
            devices = self.exchange(self.wait(first_device))
            self.job.bulk = self.wait(lambda: Bulk(devices, self.rank))
        return self.job.bulk

    def _encode(self, digest: bytes, payload: object, failure: str = "") -> bytes:
        site = stacks.call_site(self._frame)
        return pickle.dumps((self.label, digest, site and (site.file, site.line), payload, failure))

    def _round(self, message: bytes) -> list[_Message]:
        self._begun = True
        received = self.wait(lambda: self.job.channel.exchange(message))
        return [_Message(*pickle.loads(data)) for data in received]

    def _explain(self, messages: list[_Message], layout: dict[str, str]) -> str:
        places = {rank: m.place for rank, m in enumerate(messages)}
        lines = [f"  {errors.name_ranks(r)}: {at}" for at, r in errors.group_ranks(places).items()]
        for rank, message in enumerate(messages):
            if message.failure:
                head = f"rank {rank} failed in {message.label}: {message.failure}"
                return "\n".join([head, *lines])
        if any(message.label != self.label for message in messages):
            odd = errors.odd_ones_out(message.label for message in messages)
            fix = "fix: every rank must make the same calls in the same order"
            return "\n".join([f"the ranks are in different calls: {odd}", *lines, fix])
        layouts: list = [m.payload for m in self._round(self._encode(b"", layout))]
        odd = errors.odd_ones_out(message.layout for message in messages)
        found = errors.differences(layouts) or ["  the same leaves come in different orders"]
        fix = "fix: pass the same tree, shapes and dtypes on every rank (allgather takes any)"
        return "\n".join([f"{self.label} got different arguments: {odd}", *lines, *found, fix])
