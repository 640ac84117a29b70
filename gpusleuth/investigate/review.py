"""What the fleet has lost in a period, to what, and which machines keep failing."""

from datetime import UTC, datetime

import msgspec

from gpusleuth.detectors.hardware.repeats import MEMORY_DAYS
from gpusleuth.sql.reader import Reader


class Tally(msgspec.Struct, kw_only=True):
    pattern: str | None = None
    incidents: int
    jobs_hit: int
    hours_between: float | None = None
    gpu_hours_lost: float | None
    marked_right: int
    marked_wrong: int
    precision: float | None


class Offender(msgspec.Struct):
    cluster: str
    kind: str
    name: str
    serial: str | None
    node: str
    incidents: int
    patterns: list[str]
    last_at: str
    last_action: str
    last_id: str


class Review(msgspec.Struct):
    since: datetime
    until: datetime
    total: Tally
    patterns: list[Tally]
    memory_days: int
    repeat_offenders: list[Offender]


def _total(tallies: list[Tally]) -> Tally:
    right, wrong = sum(t.marked_right for t in tallies), sum(t.marked_wrong for t in tallies)
    lost = [tally.gpu_hours_lost for tally in tallies if tally.gpu_hours_lost is not None]
    return Tally(
        incidents=sum(tally.incidents for tally in tallies),
        jobs_hit=sum(tally.jobs_hit for tally in tallies),
        gpu_hours_lost=sum(lost) if lost else None,
        marked_right=right,
        marked_wrong=wrong,
        precision=right / (right + wrong) if right + wrong else None,
    )


def repeat_offenders(reader: Reader, until_ms: int, replayed: bool = False) -> list[Offender]:
    asked = {"until_ms": until_ms, "days": MEMORY_DAYS, "replayed": replayed}
    return msgspec.convert(reader.named("offenders", asked), list[Offender])


def review(reader: Reader, since_ms: int, until_ms: int, replayed: bool) -> Review:
    watched_ms = reader.named("watched_since", {"replayed": replayed})[0]["since_ms"]
    since_ms = min(max(since_ms, watched_ms or since_ms), until_ms)
    period = {"since_ms": since_ms, "until_ms": until_ms, "replayed": replayed}
    patterns = msgspec.convert(reader.named("review", period), list[Tally])
    total = _total(patterns)
    for tally in (total, *patterns):
        if tally.incidents:
            tally.hours_between = round((until_ms - since_ms) / 3_600_000 / tally.incidents, 3)
    since, until = (datetime.fromtimestamp(ms / 1000, UTC) for ms in (since_ms, until_ms))
    offenders = repeat_offenders(reader, until_ms, replayed)
    return Review(since, until, total, patterns, MEMORY_DAYS, offenders)
