"""What /proc and a pidfd say of a process. What reads one raises OSError once it is gone."""

import fcntl
import os
import pwd
import re
import select
import struct
import threading
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from gpusleuth.shippers.hook.sitecustomize import VARIABLES
from gpusleuth.shippers.live.source import now_ms

_KERNEL_THREAD, _FORKED_WITHOUT_EXEC = 0x200000, 0x40
# From Linux 6.15, a pidfd keeps the wait status, at the end of a 64-byte struct pidfd_info.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8


class Stat(NamedTuple):
    name: str
    state: str
    parent: int
    started: int
    is_kernel: bool
    wait_status: int
    is_fork: bool


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208


def read(pid: int, name: str, limit: int = 1 << 20) -> str:
    """Without a file object, which costs more than the read, for many processes each tick."""
    file, content = os.open(f"/proc/{pid}/{name}", os.O_RDONLY), bytearray()
    try:
        while piece := os.read(file, min(limit - len(content), 1 << 16)):
            content += piece
    finally:
        os.close(file)
    return content.decode(errors="replace")


def stat(pid: int) -> Stat:
    head, _, tail = read(pid, "stat", 4096).rpartition(")")
    if len(fields := tail.split()) < 50:
        raise ProcessLookupError(pid)
    name, flags = head.partition("(")[2], int(fields[6])
    is_kernel, is_fork = bool(flags & _KERNEL_THREAD), bool(flags & _FORKED_WITHOUT_EXEC)
    parent, started, wait_status = int(fields[1]), int(fields[19]), int(fields[49])
    return Stat(name, fields[0], parent, started, is_kernel, wait_status, is_fork)


def is_alive(pid: int, started: int) -> bool:
    """False for a zombie, and for a pid that has gone to another process."""
    try:
        now = stat(pid)
    except OSError:
        return False
    return now.started == started and now.state not in "ZX"


def descends(pid: int, ancestor: int) -> bool:
    with suppress(OSError):
        while pid not in (0, ancestor):
            pid = stat(pid).parent
    return pid == ancestor


def variables(pid: int) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in read(pid, "environ").split("\0"))
    return {name: value[:200] for name, _, value in pairs if name in VARIABLES}


def uid_and_inner_pid(pid: int) -> tuple[int, int]:
    """The second is the pid as the process itself sees it, in its container."""
    status = dict(re.findall(r"^(Uid|NSpid):(.*)", read(pid, "status"), re.MULTILINE))
    return int(status["Uid"].split()[1]), int(status.get("NSpid", str(pid)).split()[-1])


@lru_cache(maxsize=1024)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class Ending(NamedTuple):
    time_ms: int
    wait_status: int | None


class ExitWatch:
    """Notes the moment at which a process ends: the first rank to die matters most."""

    def __init__(self, pid: int, started: int) -> None:
        self.ending: Ending | None = None
        self._pid, self._started = pid, started
        try:
            pidfd = os.pidfd_open(pid)
        except (OSError, AttributeError):  # before Linux 5.3; `state` then notices
            self._is_watched = False
        else:
            self._is_watched = True
            threading.Thread(target=self._wait, args=(pidfd,), daemon=True).start()

    def state(self) -> str | None:
        """The letter that ps shows, or None once it has ended."""
        now = self._stat()
        if not self._is_watched and not self.ending and (now is None or now.state == "Z"):
            self.ending = Ending(now_ms(), now.wait_status if now else None)
        return None if self.ending else now.state if now else "X"

    def _stat(self) -> Stat | None:
        with suppress(OSError):
            if (now := stat(self._pid)).started == self._started:
                return now
        return None

    def _wait(self, pidfd: int) -> None:
        poller = select.poll()
        poller.register(pidfd, select.POLLIN)
        poller.poll()
        time_ms, zombie = now_ms(), self._stat()
        status = zombie.wait_status if zombie else None
        with suppress(OSError):
            answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            mask, code = struct.unpack("Q52xi", answer)
            status = code if mask & _PIDFD_INFO_EXIT else status
        os.close(pidfd)
        self.ending = Ending(time_ms, status)
