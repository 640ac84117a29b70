"""A bounded queue of batches on disk. Making room only deletes files."""

import json
import logging
import os
import struct
import zlib
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

from gpusleuth.schemas.codec import own_codec, writer_fingerprint
from gpusleuth.schemas.errors import UserError
from gpusleuth.shippers.batches import Batch
from gpusleuth.shippers.courier import Parcel
from gpusleuth.shippers.spool.segment import FILE_NAME, VERSION, Record, Segment, write_durably
from gpusleuth.shippers.spool.tiers import Tier, versions

log = logging.getLogger(__name__)

_MOST_SEGMENT_BYTES = 1 << 20
_FEWEST_SEGMENTS = 16
_SHED = struct.Struct("<3Q")  # rows, by tier


class Spool:
    """`shed` counts the rows given up with each tier, and `damaged` the unreadable places.

    `shed` goes on from an earlier run's count, unless that run called `forget_shed`.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.shed = Counter(dict.fromkeys(Tier, 0))
        self.damaged = 0
        self._folder = folder
        self._segments = deque(self._found())
        self._shed_file = folder / f"shed-{VERSION}.count"
        with suppress(OSError, struct.error), self._shed_file.open("rb") as file:
            self.shed.update(dict(zip(Tier, _SHED.unpack(file.read(64)), strict=True)))
        self._has_shed_file = bool(self.shed.total())
        self.disk_bytes = sum(segment.disk_bytes for segment in self._segments)
        self._number = self._segments[-1].number if self._segments else 0
        self._writing: Segment | None = None  # never an earlier run's: a segment has one epoch
        self._sending: deque[Record] = deque()  # what is left of the first segment, once read
        self._announcements: dict[str, tuple[bytes, bytes]] = {}
        self._has_schema = False

    def __bool__(self) -> bool:
        return bool(self._segments)

    @property
    def oldest_ms(self) -> int | None:
        with suppress(IndexError):
            return self._sending[0].watermark_ms
        return None

    def append(self, batch: Batch) -> None:
        """The batch is safe unless this raises OSError."""
        if not self._has_schema:  # a later version may be the one that sends it
            fingerprint, schema = batch.parcel.announcement
            self._folder.mkdir(mode=0o700, exist_ok=True)
            write_durably(self._folder / f"{fingerprint.decode()}.avsc", schema)
            self._has_schema = True
        header, key = batch.header, batch.parcel.key
        records = {
            tier: Record(header.seq, header.watermark_ms, rows, key, zlib.compress(value, 1))
            for tier, (rows, value) in versions(batch).items()
        }
        segment = self._writing or Segment(self._folder, self._number + 1, os.urandom(8))
        before = segment.disk_bytes
        try:
            segment.append(records)
        except OSError:
            self._has_schema, self._writing = False, None  # the folder may be gone
            raise
        if segment is not self._writing:
            self._segments.append(segment)
            self._number = segment.number
        self.disk_bytes += segment.disk_bytes - before
        full = segment.disk_bytes >= min(_MOST_SEGMENT_BYTES, self.max_bytes // _FEWEST_SEGMENTS)
        self._writing = None if full else segment
        self._make_room()

    def first(self) -> Parcel | None:
        while self._segments and not self._sending:
            self._read_first_segment()
        if not self._sending:
            return None
        value = zlib.decompress(self._sending[0].compressed)
        return Parcel(self._sending[0].key, value, self._announcement(writer_fingerprint(value)))

    def remove_first(self) -> None:
        self._sending.popleft()
        if not self._sending:
            self._remove_first_segment()

    def forget_shed(self) -> None:
        """For when Kafka has the count."""
        if self._has_shed_file:
            self._has_shed_file = False
            with suppress(OSError):
                self._shed_file.unlink()

    def _found(self) -> list[Segment]:
        segments: dict[tuple[int, str], Segment] = {}
        foreign = 0
        try:
            for path in self._folder.iterdir() if self._folder.exists() else ():
                if (name := FILE_NAME.fullmatch(path.name)) and int(name[4]) == VERSION:
                    new = Segment(self._folder, int(name[1]), bytes.fromhex(name[2]))
                    segment = segments.setdefault((new.number, name[2]), new)
                    segment.sizes[Tier[name[3].upper()]] = path.lstat().st_size
                elif name:
                    foreign += 1
        except OSError as error:
            raise UserError(f"cannot use the spool {self._folder}: {error.strerror}") from error
        if foreign:
            log.warning(
                "%s has %d files of another gpusleuth, left for it to send", self._folder, foreign
            )
        return [segments[key] for key in sorted(segments)]

    def _read_first_segment(self) -> None:
        segment = self._segments[0]
        fullest: dict[int, Record] = {}
        if segment is self._writing:
            self._writing = None
        for tier in reversed(Tier):
            records, damaged = segment.read(tier)
            fullest |= {record.seq: record for record in records}
            self.damaged += damaged
        self._sending.extend(fullest[seq] for seq in sorted(fullest))
        if not fullest:
            self._remove_first_segment()

    def _remove_first_segment(self) -> None:
        segment = self._segments.popleft()
        self.disk_bytes -= segment.disk_bytes
        for tier in sorted(segment.sizes, reverse=True):
            segment.remove(tier)

    def _make_room(self) -> None:
        for tier in Tier:
            while self.disk_bytes > self.max_bytes and (segment := self._oldest_with(tier)):
                kept = segment.read(Tier(tier + 1))[0] if tier < max(Tier) else []
                held = segment.read(tier)[0]
                self.shed[tier] += max(0, sum(r.rows for r in held) - sum(r.rows for r in kept))
                self.disk_bytes -= segment.disk_bytes
                segment.remove(tier)
                self.disk_bytes += segment.disk_bytes
                if segment is self._writing:
                    self._writing = None
                if not segment.sizes:
                    self._segments.remove(segment)
                self._save_shed()

    def _save_shed(self) -> None:
        self._has_shed_file = True
        with suppress(OSError):  # this run still knows it
            write_durably(self._shed_file, _SHED.pack(*(self.shed[tier] for tier in Tier)))

    def _oldest_with(self, tier: Tier) -> Segment | None:
        under_way = self._segments[0] if self._sending else None
        return next((s for s in self._segments if tier in s.sizes and s is not under_way), None)

    def _announcement(self, fingerprint: str) -> tuple[bytes, bytes]:
        if fingerprint not in self._announcements:
            try:
                schema = (self._folder / f"{fingerprint}.avsc").read_bytes()
                json.loads(schema)
                self._announcements[fingerprint] = fingerprint.encode(), schema
            except (OSError, ValueError):  # the topic has it, if that version ever reached Kafka
                self._announcements[fingerprint] = own_codec("NodeBatch").announcement()
        return self._announcements[fingerprint]
