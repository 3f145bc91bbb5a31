"""This process's part in a job of several: its bounded waits, its failure and its exit."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from meshwright._jax import distributed as private
from meshwright.distributed import stacks
from meshwright.distributed.channel import Channel
from meshwright.distributed.errors import DistributedError, headline
from meshwright.distributed.members import Member
from meshwright.distributed.timeouts import current_timeout
from meshwright.distributed.trouble import Position, Trouble, say, stall
from meshwright.distributed.watchdog import MEMBERS, Watchdog
from meshwright.distributed.worker import Worker

if TYPE_CHECKING:
    from meshwright.distributed.bulk import Bulk

T = TypeVar("T")

_TICK = 0.05
_UNWIND_SECONDS = 2
_LONGEST_EXIT_SECONDS = 60


class Job:
    def __init__(self, store: private.Store, rank: int, size: int) -> None:
        self.rank, self.size, self.pid = rank, size, os.getpid()
        self.channel = Channel(store, rank, size)
        self.bulk: Bulk | None = None
        self.busy = threading.Lock()
        self.calls = 0
        self.interrupted: Trouble | None = None
        self._doing: tuple[str, int | None] | None = None
        self._hosts: list[str] = []
        self._failure_shown = False
        self._worker = Worker()
        self.watchdog = Watchdog(store, rank, size, self._position)

    def wait(self, label: str, function: Callable[[], T]) -> T:
        """Run something that needs other ranks. Raises if it fails, stalls or is made hopeless."""
        if self.watchdog.alarmed or self.interrupted:
            raise self.fail(self.interrupted)
        seconds = current_timeout()
        deadline = time.monotonic() + seconds
        self._doing = f"waiting in {label}", threading.get_ident()
        try:
            task = self._worker.submit(function)
            while not task.finished_within(_TICK):
                if self.watchdog.alarmed:
                    raise self.fail(None)
                if time.monotonic() > deadline:
                    raise self.fail(stall(label, seconds, self.calls))
            if task.error is not None:
                time.sleep(0.2)  # a peer's sockets close just before it can be seen to be dead
                cause = f"{label} failed on rank {self.rank}: {headline(task.error)}"
                raise self.fail(Trouble(cause)) from task.error
            return task.result
        except KeyboardInterrupt:
            self.interrupted = Trouble(f"rank {self.rank} was interrupted in {label}")
            raise
        finally:
            self._doing = None

    def fail(self, trouble: Trouble | None) -> DistributedError:
        """End the job for every rank. Returns the error to raise here."""
        report = self.watchdog.report(trouble)
        self.channel.closed.set()
        self._failure_shown = True
        return DistributedError(report)

    def hosts(self) -> list[str]:
        """Each rank's host. The others need not ask at the same time."""

        def read() -> list[str]:
            found = self.channel.store.folder(MEMBERS)
            return [
                Member.decode(found.get(str(r)) or self.channel.read(f"{MEMBERS}/{r}")).host
                for r in range(self.size)
            ]

        self._hosts = self._hosts or self.wait("a look-up of the ranks' hosts", read)
        return self._hosts

    def died_of(self, error: BaseException) -> None:
        """The program is ending with `error`, which has been shown."""
        if not self._failure_shown:
            self._doing = "failed", None
            report = str(self.fail(Trouble(stacks.describe_failure(self.rank, error))))
            if not isinstance(error, KeyboardInterrupt | DistributedError):
                first = report.partition("\n")[0]
                say(report if self.watchdog.wrote_report else f"first failure: {first}")
        # From here on nothing may hold the process: not a thread, nor a collective in flight.
        with contextlib.suppress(RuntimeError):  # the thread that this needs could not start
            faulthandler.dump_traceback_later(_LONGEST_EXIT_SECONDS, exit=True, file=2)

    def leave(self, shutdown: Callable[[], None]) -> None:
        """Wait for the others in JAX's `shutdown`, unless the job has failed or fails meanwhile."""
        try:
            if not self._shut_down(shutdown):
                if not self._failure_shown:
                    cause = str(self.fail(self.interrupted)).partition("\n")[0]
                    say(f"rank {self.rank} leaves a failed job: {cause}")
                self.watchdog.outlive_others()
        finally:
            private.abandon()
            # A thread that returns from JAX while Python is finalising would abort the process.
            self.watchdog.stop()
            self._worker.stop(0.5)

    def _shut_down(self, shutdown: Callable[[], None]) -> bool:
        if self.watchdog.alarmed or self.interrupted:
            return False
        # `finally: jax.distributed.shutdown()` would hide an exception until the others came.
        error = sys.exception()
        how, failing = f"rank {self.rank} exited", False
        if error is not None and (failing := stacks.is_failure(error)):
            how = stacks.describe_failure(self.rank, error)
        self._doing = "exiting", threading.get_ident()
        self._worker.submit(lambda: self.watchdog.announce_exit(how))
        task, began = self._worker.submit(shutdown), time.monotonic()
        while not task.finished_within(_TICK):
            if self.watchdog.alarmed:
                return False
            if failing and time.monotonic() - began > _UNWIND_SECONDS:
                self.fail(Trouble(how))
                return False
        if task.error is not None:
            self.interrupted = Trouble(f"rank {self.rank} cannot shut down: {headline(task.error)}")
        return task.error is None

    def _position(self) -> Position:
        doing, thread = self._doing or ("running", threading.main_thread().ident)
        frame = sys._current_frames().get(thread or 0)
        stack = stacks.format_frames(traceback.extract_stack(frame)) if frame else ()
        return Position(self.calls, doing, stack)
