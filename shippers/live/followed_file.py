"""One log file, known by its content as well as its inode, and how far it has been sent."""

import fcntl
import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from gpusleuth.schemas.batch import Block
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.notation import source_id
from gpusleuth.shippers.live.lines import MAX_LINE_BYTES, Piece, Progress, cut
from gpusleuth.shippers.live.log_rows import LogRows, format_of
from gpusleuth.shippers.live.patterns import shown
from gpusleuth.shippers.live.source import now_ms

QUIET_S = 5.0
# Lines that came in a longer gap between two looks get no time.
CAUGHT_UP_S = 12.0
SAMPLE_BYTES = 1024
_FS_IOC_GETVERSION = 0x80087601

Inode = tuple[int, int]


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def generation_of(descriptor: int) -> int | None:
    """Tells apart the files that have had one inode, on ext4, XFS, Btrfs and Lustre."""
    try:
        return int.from_bytes(fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8)), "little")
    except OSError:
        return None


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def sample_before(descriptor: int, end: int) -> bytes:
    return os.pread(descriptor, min(end, SAMPLE_BYTES), max(0, end - SAMPLE_BYTES))


class SavedLog(msgspec.Struct, frozen=True, kw_only=True):
    source: str  # the path at which it was first found
    path: str  # the path at which it was last found
    inode: Inode
    generation: int | None
    modified_ns: int
    source_id: int
    identity: dict[str, str | int]
    machine: bool
    format: str | None = None
    progress: Progress = Progress()
    # How much may have reached Kafka, and digests of that content's two ends.
    released: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)] = 0
    head: str = _digest(b"")
    tail: str = _digest(b"")


def first_sight(path: str, descriptor: int, node: str, identity: Row, machine: bool) -> SavedLog:
    """Its id differs for any other content, and is saved before a line of it leaves."""
    status, generation = os.fstat(descriptor), generation_of(descriptor)
    head = sample_before(descriptor, min(status.st_size, SAMPLE_BYTES))
    start = 0
    with suppress(OSError):  # a hole may be far too large to read through
        start = os.lseek(descriptor, 0, os.SEEK_DATA)
    return SavedLog(
        source=path,
        path=path,
        inode=inode_of(status),
        generation=generation,
        modified_ns=status.st_mtime_ns,
        source_id=source_id(node, path, status.st_ino, status.st_ctime_ns, status.st_size, head),
        identity=identity,
        machine=machine,
        progress=Progress(offset=start, sent=start),
    )


class FollowedFile:
    def __init__(self, saved: SavedLog) -> None:
        self.saved = saved
        self.acknowledged = saved.progress
        self.descriptor: int | None = None
        self.version = (-1, -1)  # size and time of change, when last looked at
        self.changed_at = self.served_at = time.monotonic()
        self.caught_up_at: float | None = None
        self._rows: LogRows | None = None

    def attach(self, path: str, descriptor: int) -> None:
        self.close()
        self.descriptor, self.changed_at = descriptor, time.monotonic()
        inode, generation = inode_of(os.fstat(descriptor)), generation_of(descriptor)
        self._update(path=path, inode=inode, generation=generation)

    def close(self) -> None:
        if self.descriptor is not None:
            descriptor, self.descriptor, self._rows = self.descriptor, None, None
            os.close(descriptor)

    def is_held_by(self, descriptor: int) -> bool:
        """Whether that file begins with what has been sent of this one."""
        released = self.saved.released
        head = sample_before(descriptor, min(released, SAMPLE_BYTES))
        tail = sample_before(descriptor, released)
        return (_digest(head), _digest(tail)) == (self.saved.head, self.saved.tail)

    def is_intact(self) -> bool:
        """Looks at the open file. False once it has been truncated or written over."""
        assert self.descriptor is not None
        status = os.fstat(self.descriptor)
        if (version := (status.st_size, status.st_mtime_ns)) != self.version:
            if not self.is_held_by(self.descriptor):
                return False
            self.version, self.changed_at = version, time.monotonic()
            self._update(modified_ns=status.st_mtime_ns)
        return True

    @property
    def unsent_bytes(self) -> int:
        return self.version[0] - self.saved.progress.sent

    @property
    def may_have_been_cut_short(self) -> bool:
        """Of a file that is gone: it had unsent lines, or was replaced while no shipper ran."""
        was_never_seen = self.version[0] < 0
        return Path(self.saved.source).exists() if was_never_seen else self.unsent_bytes > 0

    @property
    def was_caught_up(self) -> bool:
        return self.caught_up_at is not None and time.monotonic() - self.caught_up_at < CAUGHT_UP_S

    def read(self, max_bytes: int, max_lines: int) -> list[Block]:
        """The next lines, up to the size that `is_intact` saw."""
        assert self.descriptor is not None
        start, size, now = self.saved.progress, self.version[0], time.monotonic()
        if repeating := self.saved.released > start.sent:
            # These bytes may have been sent before a crash: cut them exactly as they were then.
            end, flush, max_lines = self.saved.released, True, self.saved.released
        else:
            end = min(size, start.offset + max_bytes)
            flush = end == size and now - self.changed_at >= QUIET_S
        base = max(0, start.offset - SAMPLE_BYTES)
        head = os.pread(self.descriptor, SAMPLE_BYTES, 0)
        content = os.pread(self.descriptor, max(0, end - base), base)
        if len(content) < end - base or not self.is_held_by(self.descriptor):
            return []  # truncated just now; the next look deals with it
        data = content[start.offset - base :]
        if end == size and not repeating:
            data = data.rstrip(b"\0")  # on NFS, another client's write that has yet to arrive
        pieces, progress = cut(data, start, flush=flush, limit=max_lines)
        blocks = self._frame(pieces, now_ms() if self.was_caught_up else None)
        self._update(
            progress=progress,
            released=progress.sent,
            head=_digest(head[: progress.sent]),
            tail=_digest(content[: progress.sent - base][-SAMPLE_BYTES:]),
        )
        self.served_at = now
        self.caught_up_at = now if end == size and len(pieces) < max_lines else None
        return blocks

    def _update(self, **fields: object) -> None:
        self.saved = msgspec.structs.replace(self.saved, **fields)

    def _frame(self, pieces: list[Piece], time_ms: int | None) -> list[Block]:
        assert self.descriptor is not None
        if not pieces:
            return []
        if self._rows is None:
            saved = self.saved
            format = saved.format or format_of(pieces, machine=saved.machine)
            shared = saved.identity | {"source": shown(saved.source), "source_id": saved.source_id}
            start = max(0, saved.progress.offset - MAX_LINE_BYTES)
            earlier = os.pread(self.descriptor, saved.progress.offset - start, start)
            self._rows = LogRows(format, shared, earlier, machine=saved.machine)
            self._update(format=format)
        return self._rows.blocks(pieces, time_ms)
