"""The thread that learns of a failure, gathers every rank's stack, and ends a rank that is deaf.

The first rank to see trouble sets the alarm key. Every watchdog answers it with its rank's
position, and the rank that set it writes the one report that all of them show.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import astuple

from meshwright._jax.distributed import Store, survives_failures
from meshwright.distributed.devices import Devices
from meshwright.distributed.errors import headline
from meshwright.distributed.members import Member
from meshwright.distributed.trouble import Position, Trouble, describe, say

MEMBERS, _EXITING = "meshwright/members", "meshwright/exiting"
_NEWS, _ANSWERS, _REPORT = "meshwright/news", "meshwright/answers", "meshwright/report"

_ANSWER_SECONDS = 1.5
_REPORT_SECONDS = _ANSWER_SECONDS + 0.7
_GRACE_SECONDS = 0.7

_LEFT_FIX = "fix: every rank must make the same calls before it exits"


class Watchdog:
    """Watches one rank's job. `position` says where the rank is now."""

    def __init__(self, store: Store, rank: int, size: int, position: Callable[[], Position]):
        self._store, self._rank, self._size, self._position = store, rank, size, position
        self.alarmed = False
        self.wrote_report = False
        self.call_in_progress: int | None = None
        self._exiting = False
        self.devices = Devices(store, _NEWS)
        self._me = Member.this_process()
        self._members: dict[int, Member] = {}
        self._answered = set(range(size))
        self._trouble: Trouble | None = None
        self._report: str | None = None
        self._wake, self._reported, self._heard = (threading.Event() for _ in range(3))
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="meshwright watchdog", daemon=True)
        self._thread.start()

    def report(self, trouble: Trouble | None = None) -> str:
        """Raise the alarm unless it is up, and return the report. Asks the service nothing itself.

        The caller takes over the duty to end this rank.
        """
        self._heard.set()
        self._trouble = self._trouble or trouble
        self.alarmed = True
        self._wake.set()
        if not self._reported.wait(_REPORT_SECONDS):
            self._finish(self._own_report("did not answer"))
        assert self._report is not None
        return self._report

    def announce_exit(self, how: str) -> None:
        """Tell the others that calls after this rank's last cannot finish. This may block."""
        self._exiting = True
        self._heard.set()
        self._store.put(f"{_EXITING}/{self._rank}", b"exiting")
        self._store.put(f"{_NEWS}/left", json.dumps([self._position().calls, how]).encode())

    def stop(self) -> None:
        self._stopped = True
        self._heard.set()
        self._wake.set()
        self._thread.join(0.5)
        self.devices.stop()

    def outlive_others(self) -> None:
        """Keep rank 0 a moment longer: JAX aborts a process whose coordinator has gone."""
        deadline = time.monotonic() + _GRACE_SECONDS + 0.8
        while self._rank == 0 and time.monotonic() < deadline:
            ended = {rank for rank, it in self._neighbours().items() if not it.is_alive()}
            if self._answered - {0} <= ended:
                return
            time.sleep(0.02)

    def _run(self) -> None:
        try:
            self._store.put(f"{MEMBERS}/{self._rank}", self._me.encode())
            while not self._stopped:
                if (trouble := self._look()) is not None:
                    self.alarmed = True
                    report = self._agree_on_report(trouble)
                    if self._rank == 0:
                        self._answered = set(map(int, self._store.folder(_ANSWERS)))
                    self._finish(report)
                    break
                self._wake.wait(max(0.2, self._size / 1000))
        except RuntimeError as error:
            if self._exiting and not self.alarmed:
                return  # the service closes once all have left; had it died, JAX would abort us
            self._finish(self._own_report(f"cannot be reached ({headline(error)})"))
        if not self._heard.wait(_GRACE_SECONDS) and not survives_failures():
            self._end_process()

    def _look(self) -> Trouble | None:
        """What is wrong, if anything. A cause seen out there explains our own trouble best."""
        own = self._trouble
        news = self._store.folder(_NEWS)
        if "alarm" in news:
            return Trouble(*json.loads(news["alarm"]))
        if len(self._members) < self._size:
            found = self._store.folder(MEMBERS)
            self._members = {int(rank): Member.decode(data) for rank, data in found.items()}
        for rank, member in self._neighbours().items():
            if not (member.is_alive() or self._left_with_us(rank)):
                return Trouble(f"rank {rank} died (pid {member.pid} on {member.host})", absent=rank)
        if "left" in news:
            calls, how = json.loads(news["left"])
            if (self.call_in_progress or 0) > calls:
                return Trouble(f"{how} while rank {self._rank} waits for it", _LEFT_FIX)
        if error := self.devices.keep_up(news, self._exiting or self.call_in_progress is not None):
            return Trouble(f"rank {self._rank} cannot start its devices: {headline(error)}")
        return own

    def _left_with_us(self, rank: int) -> bool:
        return self._exiting and self._store.get(f"{_EXITING}/{rank}") is not None

    def _neighbours(self) -> dict[int, Member]:
        return {rank: it for rank, it in sorted(self._members.items()) if self._me.can_see(it)}

    def _agree_on_report(self, trouble: Trouble) -> str:
        self._trouble = trouble
        self.wrote_report = self._store.put(f"{_NEWS}/alarm", json.dumps(astuple(trouble)).encode())
        self._store.put(f"{_ANSWERS}/{self._rank}", json.dumps(self._position()).encode())
        if not self.wrote_report and (report := self._store.get(_REPORT, _REPORT_SECONDS - 0.2)):
            return report.decode()
        deadline = time.monotonic() + _ANSWER_SECONDS * self.wrote_report
        expected = self._size - (trouble.absent is not None)
        while len(answers := self._store.folder(_ANSWERS)) < expected:
            if time.monotonic() > deadline:
                break
            time.sleep(0.03)
        positions = {}
        for rank, answer in answers.items():
            calls, doing, stack = json.loads(answer)
            positions[int(rank)] = Position(calls, doing, tuple(stack))
        text = describe(trouble, positions, self._size)
        self._store.put(_REPORT, text.encode(errors="replace"))
        return text

    def _own_report(self, what: str) -> str:
        """For when there is no service to agree on a report through."""
        at = self._position()
        cause = f"{self._trouble.cause}: " if self._trouble else ""
        head = f"{cause}rank 0, which hosts the coordination service, {what}"
        return "\n".join(
            [head, f"  rank {self._rank}: {at.doing}", *(f"    {f}" for f in at.stack)]
        )

    def _finish(self, report: str) -> None:
        self._report = self._report or report
        self.alarmed = True
        self._reported.set()

    def _end_process(self) -> None:
        """The rank is computing, asleep or stuck in a collective: no exception can reach it."""
        assert self._report is not None
        shown = self._report if self.wrote_report else self._report.partition("\n")[0]
        # A flush waits for the stream's lock, which the stuck thread may hold.
        flush = threading.Thread(target=lambda: sys.stdout and sys.stdout.flush(), daemon=True)
        try:
            say(f"ending rank {self._rank}: {shown}")
            flush.start()
            flush.join(0.2)
            self.outlive_others()
        finally:
            os._exit(1)
