"""Whether a job's collective counters on one node move. Only a change of that is reported."""

from statistics import median

import msgspec
import polars as pl

from gpusleuth.detectors.frames import tuples_of
from gpusleuth.detectors.live.counters import encode_counters
from gpusleuth.detectors.live.probed import STUCK_MS
from gpusleuth.detectors.metrics.points import kept
from gpusleuth.detectors.scan.lines import finding_at
from gpusleuth.detectors.scan.signals import NotesOf, Scanned
from gpusleuth.schemas.findings import Detail, Finding, Role

SIGNAL = "progress"

_LEAST_STILL_MS = 3000
_STILL_AT_START_MS = 30_000
_TIMES_USUAL_GAP = 3
_MOVES_OF_START = 5
_GAPS_KEPT = 15
_REPEAT_MS = 10_000
# A longer step between two ticks is a clock that jumped, or a shipper that was away.
_LONGEST_TICK_MS = 10_000
_MOST_JOBS = 256
_ADVANCE_EVERY_MS = 5000
# A rank can go on without a dead peer for a few steps, or for some seconds of short ones.
_STEPS_OF_LEAD, _LEAST_LEAD_MS = 3, 10_000


class Motion(msgspec.Struct):
    counts: tuple[int, int] | None = None
    ticked_ms: int = 0
    still_ms: int = 0
    gaps_ms: list[int] = []
    longest_pause_ms: int = 0
    reported_at_ms: int | None = None  # how long it had stood still at the last report
    stuck: int = 0  # ranks that probes have seen inside one call for long
    advanced_ms: int = 0

    @property
    def lead_ms(self) -> int:
        return max(_LEAST_LEAD_MS, sum(self.gaps_ms[-_STEPS_OF_LEAD:]))

    @property
    def is_starting(self) -> bool:
        return len(self.gaps_ms) < _MOVES_OF_START

    @property
    def is_still(self) -> bool:
        if self.is_starting:
            return self.still_ms >= _STILL_AT_START_MS
        return self.still_ms >= max(_LEAST_STILL_MS, _TIMES_USUAL_GAP * median(self.gaps_ms))

    def tick(self, time_ms: int, enqueued: int, completed: int, stuck: int) -> Role | None:
        """The role of the finding that this tick calls for, if any."""
        before, self.counts = self.counts, (enqueued, completed)
        self.still_ms += min(max(time_ms - self.ticked_ms, 0), _LONGEST_TICK_MS) if before else 0
        has_new_waiters, self.ticked_ms, self.stuck = stuck > self.stuck, time_ms, stuck
        if before is None:
            return Role.CONTEXT
        # Only new work is motion: Gloo also counts a collective that timed out as completed.
        if enqueued != before[0]:
            if not self.is_starting:
                self.longest_pause_ms = max(self.longest_pause_ms, self.still_ms)
            self.gaps_ms = [*self.gaps_ms, self.still_ms][-_GAPS_KEPT:]
            was_still, self.still_ms, self.reported_at_ms = self.reported_at_ms is not None, 0, None
            return Role.CONTEXT if was_still else None
        if not self.is_still:
            return None
        said_ms = self.reported_at_ms
        is_news = said_ms is None or has_new_waiters
        if not is_news and self.counts == before and self.still_ms - (said_ms or 0) < _REPEAT_MS:
            return None
        self.reported_at_ms = self.still_ms
        return Role.CLUE if is_news else Role.CONTEXT


def _finding(rows: pl.DataFrame, motion: Motion, role: Role) -> Finding:
    details = {
        "as_of": motion.ticked_ms,
        "is_still": motion.is_still,
        "still_ms": motion.still_ms,
        "longest_pause_ms": motion.longest_pause_ms,
        "lead_ms": motion.lead_ms,
        "is_starting": motion.is_starting,
        "counters": encode_counters(rows),
    }
    return finding_at(rows.row(0, named=True), "motion", role, rank=None, pid=None, details=details)


def _advance(job: str | None, attempt: int | None, motion: Motion) -> Finding:
    """For the node stage's roll alone: a job that runs on shows that a silent peer lives."""
    motion.advanced_ms = motion.ticked_ms
    details: dict[str, Detail] = {
        "unproved_ms": motion.still_ms + motion.lead_ms,
        "is_still": motion.is_still,
    }
    return Finding(kind="advance", job=job, attempt=attempt, details=details)


def scan(rows: pl.DataFrame, notes_of: NotesOf) -> Scanned:
    # The rows of a dump have its source id; live levels have none.
    rows = rows.filter(pl.col("source_id") == 0)
    is_stuck = pl.col("in_call").is_not_null() & (pl.col("unchanged_ms") >= STUCK_MS)
    ticks = (
        rows.with_row_index()
        .group_by("batch", "source", "job", "attempt", maintain_order=True)
        .agg(
            pl.col("time_ms").max(), pl.col("enqueued", "completed").sum(), is_stuck.sum(), "index"
        )
    )
    indices = ticks["index"]
    for number, tick in enumerate(tuples_of(ticks.drop("index"))):
        batch, source, job, attempt, time_ms, enqueued, completed, stuck = tick
        notes, key = notes_of(batch, source), f"{job}/{attempt or 0}"
        motion = kept(notes, key, Motion)
        notes[key] = notes.pop(key)  # the job seen longest ago is forgotten first
        if len(notes) > _MOST_JOBS:
            del notes[next(iter(notes))]
        if role := motion.tick(time_ms or 0, enqueued, completed, stuck):
            yield batch, _finding(rows[indices[number]], motion, role)
        if abs(motion.ticked_ms - motion.advanced_ms) >= _ADVANCE_EVERY_MS:
            yield batch, _advance(job, attempt, motion)
