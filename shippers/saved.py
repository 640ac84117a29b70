"""Saved files and folders as a stream of events, for `diagnose` and `replay`."""

import io
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import BinaryIO

from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.notation import source_id
from gpusleuth.schemas.verdict import Input
from gpusleuth.shippers.archives.limits import Meter, OverLimit, seekable
from gpusleuth.shippers.archives.unpack import MAGIC_BYTES, Entry, is_packed, unpack
from gpusleuth.shippers.identity import identify, scheduler_job
from gpusleuth.shippers.node_names import node_from_folder, node_from_path
from gpusleuth.shippers.readers import dumps
from gpusleuth.shippers.readers.file import SavedFile
from gpusleuth.shippers.readers.flight_recorder import workers
from gpusleuth.shippers.readers.interface import Format
from gpusleuth.shippers.sections.parts import Parts
from gpusleuth.shippers.streams import PIECE_BYTES, peek, watched
from gpusleuth.shippers.walk import STANDARD_INPUT, Found, describe, find_files, printable

# Bytes done and in all, as they lie on disk, and the file in hand. A pipe adds to neither.
OnProgress = Callable[[int, int, str], None]


@contextmanager
def _as_user_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(describe(error)) from error


class _JobsByFolder:
    """The job ids in each folder's tree, for the files that show none."""

    def __init__(self) -> None:
        self._jobs: defaultdict[Path, set[str]] = defaultdict(set)

    def add(self, path: Path, job: str | None) -> None:
        if job:
            for folder in path.parents:
                self._jobs[folder].add(job)

    def sole_job_near(self, path: Path) -> str | None:
        for folder in (*path.parents, Path("/")) if self._jobs else ():
            if jobs := self._jobs.get(folder):
                return next(iter(jobs)) if len(jobs) == 1 else None
        return None


def _sole_job(chunks: Iterator[Chunk]) -> str | None:
    jobs: set[str] = set()
    for chunk in chunks:
        jobs.update(row["job"] for block in chunk for row in block.rows() if row.get("job"))
        if len(jobs) > 1:
            return None
    return next(iter(jobs), None)


class SavedFiles:
    """`inputs` says what became of each file, once `chunks()` is exhausted."""

    def __init__(self, paths: Sequence[Path], on_progress: OnProgress | None = None) -> None:
        self.inputs: list[Input] = []
        self._paths = paths
        self._on_progress = on_progress
        self._scheduled = _JobsByFolder()
        self._launched = _JobsByFolder()
        self._pipes: dict[Path, BinaryIO] = {}
        # The sizes of the files that are one dump each, unpacked.
        self._dumps: dict[Path, int] = {}
        self._done = self._total = 0
        # An archive that is the whole input stands for the folder that it was made of.
        self._is_lone_file = False
        self._top_folders: set[tuple[str, ...]] = set()

    def chunks(self) -> Iterator[Chunk]:
        self.inputs.clear()
        self._dumps.clear()
        with ExitStack() as held:
            files = [self._piped(f, held) if f.is_stream else f for f in find_files(self._paths)]
            self._is_lone_file = len(files) == 1 and not self._paths[0].is_dir()
            self._done, self._total = 0, sum(found.size for found in files)
            files = [self._surveyed(found) for found in files]
            answers = held.enter_context(workers.read_ahead(self._dumps))
            for found in files:
                if found.path in self._dumps and (answer := next(answers)):
                    yield self._dump(found, answer)
                else:
                    yield from self._file(found)
                self._done += found.size
                self._report(found, 0)

    def _dump(self, found: Found, answer: workers.Columns) -> Chunk:
        shared = self._identity(found, dumps.FORMAT) | {
            "rank": dumps.rank_of(printable(found.path))
        }
        chunk = workers.chunk_of(answer, shared)
        outcome = self._outcome(found)
        outcome.format, outcome.events = dumps.FORMAT.name, sum(map(len, chunk))
        return chunk

    def _file(self, found: Found) -> Iterator[Chunk]:
        try:
            for entry in self._entries(found, Meter(), counts=True):
                yield from self._read(*entry)
        except UserError as error:
            self._outcome(found).problem = str(error)

    def _piped(self, found: Found, pipes: ExitStack) -> Found:
        """Opens a pipe. An archive is copied from it, since it must be read twice."""
        try:
            with _as_user_errors():
                if found.path != STANDARD_INPUT:
                    stream: BinaryIO = pipes.enter_context(found.path.open("rb"))
                elif sys.stdin is None:
                    raise UserError("standard input is closed")
                else:
                    stream = sys.stdin.buffer
                start, stream = peek(stream, MAGIC_BYTES)
                if is_packed(start):
                    stream = pipes.enter_context(seekable(stream))
                    found = replace(found, is_stream=False, size=stream.seek(0, io.SEEK_END))
        except UserError as error:
            return replace(found, problem=str(error))
        self._pipes[found.path] = stream
        return found

    def _report(self, found: Found, done: int) -> None:
        if self._on_progress:
            self._on_progress(self._done + min(done, found.size), self._total, found.source)

    def _entries(self, found: Found, meter: Meter, *, counts: bool) -> Iterator[Entry]:
        def on_read(size: int) -> None:
            meter.packed += size
            self._report(found, meter.packed if counts else 0)

        if found.problem:
            raise UserError(found.problem)
        with _as_user_errors(), ExitStack() as opened:
            stream = self._pipes.get(found.path) or opened.enter_context(found.path.open("rb"))
            if not found.is_stream:
                stream.seek(0)
            yield from unpack(found, watched(stream, on_read), meter)

    def _surveyed(self, found: Found) -> Found:
        """A first look at each file, since one that sorts last may name the job of the first."""
        if found.is_stream:
            return found
        meter = Meter()
        jobs: list[tuple[_JobsByFolder, Path, str | None]] = []
        try:
            for entry, stream in self._entries(found, meter, counts=False):
                if entry.member:
                    self._top_folders.add(entry.member.parts[:-1][:1])
                if stream:
                    jobs += self._jobs_named(entry, stream, meter, is_plain=entry is found)
        except UserError as error:
            return replace(found, problem=str(error))
        for index, path, job in jobs:
            index.add(path, job)
        return found

    def _jobs_named(
        self, found: Found, stream: BinaryIO, meter: Meter, *, is_plain: bool
    ) -> Iterator[tuple[_JobsByFolder, Path, str | None]]:
        with _as_user_errors():
            file = SavedFile(printable(found.path), stream)
            parts = Parts(file)
            for part in parts.first_few():
                is_dump = is_plain and part.section.file is file and part.reader is dumps
                if (
                    is_dump
                    and found.size <= workers.MAX_FILE_BYTES
                    and dumps.rank_of(file.path) is not None
                ):
                    self._dumps[found.path] = found.size
                if part.format.about == "scheduler":
                    # The problem comes up again, and is listed, when the file is read.
                    with suppress(UserError):
                        yield self._scheduled, found.path, _sole_job(part.chunks({}))
                elif part.format.about == "job":
                    yield self._scheduled, found.path, scheduler_job(file.path)
                    yield self._launched, found.path, identify(file.path).get("job")
            # A bomb is found out here, before its lines cost anything.
            while parts.format and meter.may_be_bomb and stream.read(PIECE_BYTES):
                pass
            meter.add_read(0)

    def _outcome(self, found: Found) -> Input:
        if not self.inputs or self.inputs[-1].source != found.source:
            self.inputs.append(Input(found.source))
        return self.inputs[-1]

    def _read(self, found: Found, stream: BinaryIO | None) -> Iterator[Chunk]:
        outcome = self._outcome(found)
        if not stream:
            outcome.problem = found.problem
            return
        with _as_user_errors():
            parts = Parts(SavedFile(printable(found.path), stream))
            for part in parts:
                try:
                    for chunk in part.chunks(self._identity(found, part.format)):
                        outcome.events += sum(map(len, chunk))
                        yield chunk
                except OverLimit:
                    raise
                except UserError as error:
                    outcome.problem = str(error)
                finally:
                    outcome.format = parts.format
            outcome.problem = outcome.problem or parts.problem

    def _within_input(self, found: Found) -> PurePath:
        if not (found.member and self._is_lone_file):
            return found.relative
        below_archive = found.relative.parts[1:]
        has_top_folder = len(self._top_folders) == 1 and () not in self._top_folders
        return PurePath(*below_archive[has_top_folder:])

    def _identity(self, found: Found, format: Format) -> Row:
        shared: Row = {"source": found.source, "source_id": source_id(found.source)}
        if format.about == "machine":
            node = node_from_path(self._within_input(found)) or node_from_folder(found.path)
            return shared | {"node": node}
        if format.about == "scheduler":
            return shared
        path = printable(found.path)
        own = identify(path)
        job = (
            scheduler_job(path)
            or self._scheduled.sole_job_near(found.path)
            or own.get("job")
            or self._launched.sole_job_near(found.path)
        )
        return shared | own | {"job": job}
