"""Sifts log lines in columns, so that only those that matter become Python objects."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import polars as pl

from gpusleuth.detectors.metrics.names import SIEVE
from gpusleuth.detectors.metrics.points import in_runs, of_log, of_whole_source
from gpusleuth.detectors.metrics.summaries import summarise
from gpusleuth.detectors.scan.lines import MAX_QUOTE, LineReader, Memories, line_finding
from gpusleuth.detectors.scan.prefixes import speaker_of
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.signatures.layout import PROGRESS_LINE
from gpusleuth.detectors.state import pack, unpack
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.findings import Finding, Role

# A job's start is read from the first line with a time among this many.
_HEAD_LINES = 200
_REMEMBERED_IDS = 32
_STORM_LINES = 500
_RUN = ("batch", "source", "source_id")


class Source(msgspec.Struct):
    """What the scan remembers of one log, which rotation may spread over several source ids."""

    last_positions: dict[int, int] = {}
    # Orders the log's findings, which its positions cannot do across a rotation.
    telling_lines: int = 0
    era: int = 0
    start_known: bool = False
    memories: Memories = {}
    notes: dict[str, Any] = {}
    seen_ms: int = 0
    packed_notes: bytes = b""  # of a log that has gone quiet, such as an ended job's

    def pack(self) -> None:
        if self.notes:
            self.notes, self.packed_notes = {}, pack(self.notes)

    def wake(self, now_ms: int) -> None:
        self.seen_ms = max(self.seen_ms, now_ms)
        if self.packed_notes:
            self.notes, self.packed_notes = unpack(self.packed_notes, dict[str, Any]), b""

    def advance(self, source_id: int, position: int) -> int:
        """The last position that was read before."""
        before = self.last_positions.pop(source_id, -1)
        self.last_positions[source_id] = max(before, position)
        if len(self.last_positions) > _REMEMBERED_IDS:
            del self.last_positions[next(iter(self.last_positions))]
        return before


# The source with this name, of the shipper that sent this batch.
SourceLookup = Callable[[int, str | None], Source]


class LogScanner:
    def __init__(self, signatures: Iterable[Signature]) -> None:
        signatures = list(signatures)
        self._reader = LineReader(signatures)
        self._any_literal = "|".join(map(pl.escape_regex, self._reader.literals))
        self._sieve = f"{self._any_literal}|{SIEVE}|{PROGRESS_LINE}"
        # Lines that change what the lines after them mean.
        self._turning_points = [
            literal
            for signature in signatures
            if signature.printed_by != "job" and (signature.kind == "boot" or signature.remember)
            for literal in signature.literals
        ]

    def scan(self, logs: pl.DataFrame, source_of: SourceLookup) -> Iterator[tuple[int, Finding]]:
        """Each finding with the index of its batch."""
        logs = self._sifted(_unseen(logs, source_of))
        yield from self._messages(logs, source_of)
        yield from _metrics(logs, source_of)

    def _sifted(self, logs: pl.DataFrame) -> pl.DataFrame:
        """One pass drops most lines, so that the finer tests see few."""
        text, from_job = pl.col("text"), pl.col("channel") == "job"
        is_head = from_job & (pl.col("position") <= _HEAD_LINES)
        return logs.filter(text.str.contains(self._sieve) | is_head).with_columns(
            is_head=is_head,
            is_step=from_job & text.str.contains(PROGRESS_LINE),
            telling=text.str.contains(self._any_literal),
            has_metrics=from_job & text.str.contains(SIEVE),
        )

    def _messages(
        self, logs: pl.DataFrame, source_of: SourceLookup
    ) -> Iterator[tuple[int, Finding]]:
        era_at_start: dict[tuple[object, ...], int] = {}
        for row in self._telling_rows(logs):
            source = source_of(row["batch"], row["source"])
            if row["channel"] == "job":
                run = tuple(row[name] for name in _RUN)
                source.era = era_at_start.setdefault(run, source.era) + row["steps"]
            source.telling_lines += row["lines_passed"]
            for finding in self._read(row, source):
                if finding.kind == "boot" and finding.trusted:
                    source.era += 1
                finding.era, finding.position = source.era, source.telling_lines
                finding.count *= row["repeats"]
                yield row["batch"], finding

    def _telling_rows(self, logs: pl.DataFrame) -> Iterator[Row]:
        text = pl.col("text")
        is_step, steps, telling = pl.col("is_step"), pl.col("steps"), pl.col("telling")
        literals = self._reader.literals
        rows = (
            logs.filter(is_step | telling | pl.col("is_head"))
            .with_columns(steps=is_step.cum_sum().over(_RUN))
            .with_columns(is_last_step=is_step & (steps == steps.max().over(_RUN)))
            .filter(telling | pl.col("is_last_step") | pl.col("is_head"))
            .with_columns(lines_passed=telling.cast(pl.Int64), repeats=1)
        )
        if rows.height > _STORM_LINES:
            rows = self._without_repeats(rows)
        return rows.with_columns(
            literals=text.str.extract_many(literals, overlapping=True)
        ).iter_rows(named=True)

    def _without_repeats(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Of a message that a machine repeats, the first and the last, which counts the rest."""
        text, index, passed = pl.col("text"), pl.col("index"), pl.col("lines_passed")
        turns = text.str.contains_any(self._turning_points) if self._turning_points else False
        same = (*_RUN, "node", "channel", "pid", "text", "stretch")
        is_first, is_last = index == index.first().over(same), index == index.last().over(same)
        from_job = pl.col("channel") == "job"
        return (
            rows.with_row_index()
            .with_columns(
                stretch=(from_job | turns).cum_sum(), lines_passed=passed.cum_sum().over(_RUN)
            )
            .with_columns(repeats=pl.when(is_first).then(1).otherwise(pl.len().over(same) - 1))
            .filter(is_first | is_last)
            .with_columns(passed - passed.shift(fill_value=0).over(_RUN))
        )

    def _read(self, row: Row, source: Source) -> Iterator[Finding]:
        if row["is_head"] and not source.start_known:
            start = _source_finding(row, "log_start")
            if start.first.clock or start.first.time_ms:
                source.start_known = True
                yield start
        if row["is_last_step"]:
            step = _source_finding(row, "progress")
            if "\r" in row["text"].strip():  # a progress bar, of which the last state counts
                step.text = row["text"].strip().rpartition("\r")[2][:MAX_QUOTE]
            yield step
        if row["literals"]:
            for finding in self._reader.read(row, row["literals"], source.memories):
                # A line with a full time needs no anchor, and a busy node logs many.
                if finding.kind != "clock_anchor" or finding.first.time_ms is None:
                    yield finding


def _source_finding(row: Row, kind: str) -> Finding:
    """One for the whole log, whichever rank printed the line."""
    return of_whole_source(line_finding(row, speaker_of(row["text"]), kind, Role.CONTEXT))


def _metrics(logs: pl.DataFrame, source_of: SourceLookup) -> Iterator[tuple[int, Finding]]:
    if (lines := logs.filter("has_metrics")).is_empty():
        return
    lines, runs = in_runs(lines, "source")
    sources = [source_of(*run) for run in runs]
    notes = [source.notes.setdefault("log_metrics", {}) for source in sources]
    for run, finding in summarise(of_log(lines, notes), notes):
        # A summary is of the log as it now stands, and has no place among its lines.
        finding.era, finding.position = sources[run].era + 1, 0
        yield runs[run][0], finding


def _unseen(logs: pl.DataFrame, source_of: SourceLookup) -> pl.DataFrame:
    """Without the lines that a restarted shipper sent again."""
    position = pl.col("position")
    runs = logs.group_by(_RUN, maintain_order=True).agg(low=position.min(), high=position.max())
    repeats = []
    for batch, name, source_id, low, high in runs.iter_rows():
        before = source_of(batch, name).advance(source_id, high)
        if source_id and low <= before:
            same_run = (pl.col("batch") == batch) & (pl.col("source_id") == source_id)
            repeats.append(same_run & (position <= before))
    return logs.filter(~pl.any_horizontal(repeats)) if repeats else logs
