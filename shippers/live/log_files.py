"""Follows the log files that one pattern matches, through rotations and restarts."""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from gpusleuth.schemas.batch import Chunk
from gpusleuth.shippers.live.followed_file import (
    CAUGHT_UP_S,
    QUIET_S,
    FollowedFile,
    Inode,
    SavedLog,
    first_sight,
    generation_of,
    inode_of,
    sample_before,
)
from gpusleuth.shippers.live.lines import MAX_LINE_BYTES
from gpusleuth.shippers.live.patterns import MAX_FILES, JobNamer, Match, Pattern, is_stale, shown
from gpusleuth.shippers.live.safe_open import opened_regular
from gpusleuth.shippers.live.source import MAX_TICK_BYTES, MAX_TICK_LINES, Source
from gpusleuth.shippers.readers.flight_recorder import looks_like_dump

# An open file would keep its disk space after deletion, and its mount busy.
CLOSE_AFTER_S = 300.0
_HEAD_BYTES = 4096
_COMPRESSED = (
    b"\x1f\x8b",
    b"\x28\xb5\x2f\xfd",
    b"\xfd7zXZ\0",
    b"BZh9",
    b"\x04\x22\x4d\x18",
    b"PK\3\4",
)


def _names_before_rotation(path: str) -> Iterator[str]:
    """`a.log` among others, for `a.log.1`, `a.log-20260713` and `a.1.log`."""
    folder, _, name = path.rpartition("/")
    for separator in re.finditer(r"[._-]", name):
        stem = f"{folder}/{name[: separator.start()]}"
        yield from {stem, stem + Path(name).suffix} - {path}


class LogFiles(Source):
    """`claims` is shared between patterns, so that a file with two names has one follower."""

    def __init__(
        self,
        pattern: Pattern,
        saved: Iterable[SavedLog],
        *,
        node: str,
        machine: bool,
        job_patterns: Sequence[Pattern],
        claims: dict[Inode, FollowedFile],
    ) -> None:
        super().__init__(f"logs {pattern.text}", node, subject=pattern.text)
        self._pattern = pattern
        self._machine = machine
        self._job_patterns = job_patterns
        self._claims = claims
        self._files = [
            FollowedFile(file)
            for file in saved
            if pattern.matches(file.source) and file.machine == machine
        ]
        claims |= {file.saved.inode: file for file in self._files}
        self._lost: set[FollowedFile] = set()
        self._search_problems: dict[str, str] = {}
        self._listings: dict[Path, list[os.DirEntry[str]]] = {}
        self._searched_at: float | None = None
        self._older_inodes: set[int] = set()

    def read(self) -> list[Chunk]:
        problems: dict[str, str] = {}
        self._listings.clear()
        for file in list(self._files):
            file.acknowledged = file.saved.progress
            try:
                self._look_at_open(file)
            except OSError as error:  # a stale NFS handle, say
                problems[shown(file.saved.source)] = f"cannot read it: {error.strerror}"
                file.close()
        if self._pattern.search_is_due():
            self._search()
        chunks = self._read_fairly(problems)
        self.health.only(self._search_problems | problems, missing=self._pattern.text)
        return chunks

    def position(self, *, delivered: bool) -> object:
        return msgspec.to_builtins(
            [
                file.saved
                if delivered
                else msgspec.structs.replace(file.saved, progress=file.acknowledged)
                for file in self._files
            ]
        )

    def _look_at_open(self, file: FollowedFile) -> None:
        if file.descriptor is None:
            return
        if not file.is_intact():
            if file.was_caught_up:
                self._older_inodes.discard(file.saved.inode[1])
            file.close()
            self._find_again(file)
        elif file.unsent_bytes <= 0:
            file.caught_up_at = time.monotonic()
        if time.monotonic() - file.changed_at > CLOSE_AFTER_S and file.caught_up_at is not None:
            file.close()

    def _read_fairly(self, problems: dict[str, str]) -> list[Chunk]:
        waiting = [f for f in self._files if f.descriptor is not None and f.unsent_bytes > 0]
        waiting.sort(key=lambda file: file.served_at)
        chunks: list[Chunk] = []
        bytes_left, lines_left = MAX_TICK_BYTES, MAX_TICK_LINES
        for index, file in enumerate(waiting):
            if bytes_left <= 0 or lines_left <= 0:
                break
            sharers, sent = len(waiting) - index, file.saved.progress.sent
            try:
                blocks = file.read(
                    max(bytes_left // sharers, 2 * MAX_LINE_BYTES), max(lines_left // sharers, 500)
                )
            except Exception as error:  # whatever it is, the other files' lines must still go out
                problems[shown(file.saved.source)] = f"cannot read it: {error}"
                continue
            chunks += [[block] for block in blocks]
            bytes_left -= file.saved.progress.sent - sent
            lines_left -= sum(map(len, blocks))
        self.backlog_bytes = sum(max(0, file.unsent_bytes) for file in waiting)
        return chunks

    def _search(self) -> None:
        problems: dict[str, str] = {}
        known = {file.saved.inode[1] for file in self._files}
        inodes, matches = set(), []
        for match in self._pattern.search(problems):
            status = match.status
            if not stat.S_ISREG(status.st_mode):
                problems[shown(match.path)] = "cannot read it: not a regular file"
                continue
            if status.st_size:
                inodes.add(status.st_ino)
            if status.st_ino in known or (status.st_size and not is_stale(status.st_mtime_ns)):
                matches.append(match)
        # A file goes by its own name rather than a link's; rotated files go first.
        matches.sort(key=lambda match: (match.through_link, match.status.st_mtime_ns, match.path))
        by_inode = {match.status.st_ino: match for match in reversed(matches)}
        for file in [file for file in self._files if file.descriptor is None]:
            try:
                self._look_at_closed(file, by_inode.get(file.saved.inode[1]))
            except OSError as error:
                problems[shown(file.saved.path)] = f"cannot read it: {error.strerror}"
        self._forget([f for f in self._lost if is_stale(f.saved.modified_ns)])
        namer = JobNamer(self._job_patterns)
        by_source = {f.saved.source: f for f in self._files if f not in self._lost}
        for match in matches:
            if inode_of(match.status) not in self._claims and match.status.st_size:
                try:
                    self._start(match, namer, by_source)
                except FileNotFoundError:
                    continue
                except OSError as error:
                    problems[shown(match.path)] = f"cannot read it: {error.strerror}"
        self._search_problems, self._older_inodes = problems, inodes
        self._searched_at = time.monotonic()

    def _look_at_closed(self, file: FollowedFile, match: Match | None) -> None:
        if file in self._lost and (match is None or inode_of(match.status) in self._claims):
            return
        path = match.path if match else file.saved.path
        with suppress(FileNotFoundError, NotADirectoryError):
            status = match.status if match else Path(path).stat()
            unchanged = (status.st_size, status.st_mtime_ns) == file.version
            if unchanged and inode_of(status) == file.saved.inode and file.unsent_bytes <= 0:
                file.caught_up_at = time.monotonic()
                return
            if self._reopen(file, path):
                return
        self._find_again(file)

    def _find_again(self, file: FollowedFile) -> None:
        """Looks through its folder for the file under a new name, or for a rotated copy."""
        self._release(file)
        folder, stem = Path(file.saved.path).parent, Path(file.saved.source).stem
        if folder not in self._listings:
            self._listings[folder] = []
            with suppress(OSError), os.scandir(folder) as entries:
                self._listings[folder] = list(entries)
        for entry in self._listings[folder]:
            with suppress(OSError):
                likely = entry.inode() == file.saved.inode[1] or entry.name.startswith(stem)
                if likely and self._reopen(file, entry.path):
                    return
        if self._listings[folder]:
            self._forget([file])
            if file.may_have_been_cut_short:
                sent = file.saved.progress.sent
                problem = f"the earlier file is gone, with any lines after its byte {sent}"
                self.health.remark(shown(file.saved.source), problem)
        else:
            self._lost.add(file)  # its file system may just not be mounted yet

    def _reopen(self, file: FollowedFile, path: str) -> bool:
        saved, status = file.saved, Path(path).stat()
        rotated = saved.source in _names_before_rotation(path)
        same_inode = status.st_ino == saved.inode[1]
        is_copy = rotated and saved.released > 0 and status.st_mtime_ns >= saved.modified_ns
        if not (same_inode or is_copy) or self._claims.get(inode_of(status), file) is not file:
            return False
        job = self._pattern.named(saved.source).get("job")
        is_copy &= self._pattern.named(path).get("job", job) == job
        with opened_regular(path) as descriptor:
            # Two jobs' logs may begin alike, and the second may get the first one's inode.
            if saved.generation is None:
                is_same = same_inode and (path == saved.path or rotated)
            else:
                is_same = same_inode and generation_of(descriptor) == saved.generation
            if not ((is_same or is_copy) and file.is_held_by(descriptor)):
                return False
            self._release(file)
            file.attach(path, os.dup(descriptor))
        self._claims[file.saved.inode] = file
        self._lost.discard(file)
        file.is_intact()
        return True

    def _start(self, match: Match, namer: JobNamer, by_source: dict[str, FollowedFile]) -> None:
        path = match.path
        if is_stale(match.status.st_mtime_ns):
            return
        with opened_regular(path) as descriptor:
            head = os.pread(descriptor, min(_HEAD_BYTES, os.fstat(descriptor).st_size), 0)
            if not head or head.startswith(_COMPRESSED) or looks_like_dump(head):
                return
            originals = filter(None, map(by_source.get, _names_before_rotation(path)))
            if any(_may_be_rotating(original, descriptor) for original in originals):
                return
            self._make_room()
            if self._machine:
                identity = {"node": self.node} | self._pattern.placed(path)
            else:
                identity = namer.identity(self._pattern, path)
            file = FollowedFile(first_sight(path, descriptor, self.node, identity, self._machine))
            if self._claims.setdefault(file.saved.inode, file) is not file:
                return
            self._files.append(file)
            self.ids_given += 1
            file.attach(path, os.dup(descriptor))
        file.is_intact()
        just_written = time.time() - match.status.st_mtime < CAUGHT_UP_S
        if just_written and match.status.st_ino not in self._older_inodes:
            file.caught_up_at = self._searched_at

    def _make_room(self) -> None:
        if len(self._files) >= MAX_FILES:
            spare = [f for f in self._files if f in self._lost or is_stale(f.saved.modified_ns)]
            if not spare:
                raise OSError(0, f"its pattern already follows {MAX_FILES} files")
            self._forget([min(spare, key=lambda f: (f not in self._lost, f.saved.modified_ns))])

    def _forget(self, files: list[FollowedFile]) -> None:
        for file in files:
            self._release(file)
            self._files.remove(file)
            self._lost.discard(file)
            file.close()

    def _release(self, file: FollowedFile) -> None:
        if self._claims.get(file.saved.inode) is file:
            del self._claims[file.saved.inode]


def _may_be_rotating(original: FollowedFile, copy: int) -> bool:
    """Whether `copy` looks like copytruncate's work in progress, and so is not a new log."""
    status = os.fstat(copy)
    if abs(time.time() - status.st_mtime) > QUIET_S:
        return False
    with suppress(OSError), opened_regular(original.saved.path) as descriptor:
        end = status.st_size
        alike = sample_before(descriptor, end) == sample_before(copy, end)
        return alike or not original.is_held_by(descriptor)
    return False
