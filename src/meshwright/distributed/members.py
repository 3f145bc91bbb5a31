"""Which host each rank is on, and whether a rank on this host still lives."""

import json
import os
import platform
from dataclasses import astuple, dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Member:
    """One rank. `space` names the system in which `pid` means something, and is "" if unknown.

    `born` tells the process from a later one with the same pid.
    """

    host: str
    space: str
    pid: int
    born: str | None

    @classmethod
    def this_process(cls) -> "Member":
        pid, space = os.getpid(), ""
        try:
            if os.readlink("/proc/self") == str(pid):
                boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
                space = f"{boot} {os.readlink('/proc/self/ns/pid')}"
        except OSError:
            pass  # not Linux: deaths are left to the launcher and to the timeout
        return cls(platform.node(), space, pid, _birth(pid))

    @classmethod
    def decode(cls, data: bytes) -> "Member":
        return cls(*json.loads(data))

    def encode(self) -> bytes:
        return json.dumps(astuple(self)).encode()

    def can_see(self, other: "Member") -> bool:
        return bool(self.space) and self.space == other.space

    def is_alive(self) -> bool:
        """Meaningful only for a member that this process `can_see`."""
        return _birth(self.pid) == self.born


def is_stopped(pid: int) -> bool:
    """False where that cannot be told."""
    return _status(pid)[:1] == ["T"]


def _birth(pid: int) -> str | None:
    """A process's start time, or None once it has ended."""
    fields = _status(pid)
    return fields[19] if fields and fields[0] not in "ZX" else None


def _status(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError):
        return []
