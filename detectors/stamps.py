"""Reading and comparing times that may lack a year or a zone, without inventing either."""

import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from gpusleuth.schemas.findings import Stamp

_ZONE_SLACK_S = 14 * 3600
_EPOCH = datetime(1970, 1, 1)
_LEAP_YEAR = 2000
_LAST_MS = 4_000_000_000_000
# Logger and launcher stamps stand before the message; a date further on is part of it.
_PREFIX_LENGTH = 110

_PRINTED = re.compile(
    r"(?P<year>20\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d)[ T_](?P<time>\d\d:\d\d:\d\d)"
    r"(?:[.,](?P<fraction>\d{1,6})\d*)?(?P<zone>Z|[+-]\d\d:?\d\d\b)?"
    # glog and c10 (E713 20:34:49), then vLLM (ERROR 10-06 14:22:01)
    r"|(?:\b[IWEF](?P<glog>\d{3,4})|[A-Z] (?P<dashed>\d\d-\d\d)) (?P<short_time>\d\d:\d\d:\d\d)"
)


class Gap(NamedTuple):
    seconds: float
    slack: float  # how far off `seconds` may be, when only one of the two has a zone


def stamp_in(text: str) -> Stamp:
    """The time that a logger or launcher printed at the start of this line."""
    match = _PRINTED.search(text, 0, _PREFIX_LENGTH)
    if not match:
        return Stamp()
    if not match["year"]:
        digits = (match["glog"] or match["dashed"].replace("-", "")).zfill(4)
        clock = f"--{digits[:2]}-{digits[2:]}T{match['short_time']}"
    else:
        clock = f"{match['year']}-{match['month']}-{match['day']}T{match['time']}"
        clock += f".{match['fraction']}" if match["fraction"] else ""
    if _wall(clock, _LEAP_YEAR) is None:
        return Stamp()
    try:
        zoned = datetime.fromisoformat(clock + match["zone"]) if match["zone"] else None
    except ValueError:
        zoned = None
    return Stamp(round(zoned.timestamp() * 1000) if zoned else None, clock)


def _wall(clock: str, year: int) -> datetime | None:
    try:
        whole = f"{year:04}{clock[1:]}" if clock.startswith("--") else clock
        return datetime.fromisoformat(whole).replace(tzinfo=None)
    except ValueError:
        return None


def as_datetime(time_ms: int | None) -> datetime | None:
    if time_ms is None or not 0 <= time_ms < _LAST_MS:
        return None
    return (_EPOCH + timedelta(milliseconds=time_ms)).replace(tzinfo=UTC)


def _reading(stamp: Stamp) -> str | None:
    utc = as_datetime(stamp.time_ms)
    return stamp.clock or (utc.isoformat() if utc else None)


def gap(earlier: Stamp, later: Stamp) -> Gap | None:
    """`later` minus `earlier`, or None when the two cannot be compared."""
    if earlier.time_ms is not None and later.time_ms is not None:
        return Gap((later.time_ms - earlier.time_ms) / 1000, 0)
    start, end = _reading(earlier), _reading(later)
    if not start or not end:
        return None
    year = next((int(text[:4]) for text in (start, end) if text[:4].isdigit()), _LEAP_YEAR)
    # A reading with no year belongs to whichever year puts it nearest to the other.
    candidates = [
        (second - first).total_seconds()
        for start_shift, end_shift in ((0, 0), (-1, 0), (0, -1), (1, 0), (0, 1))
        if (first := _wall(start, year + start_shift)) and (second := _wall(end, year + end_shift))
    ]
    if not candidates:
        return None
    return Gap(min(candidates, key=abs), 0 if earlier.clock and later.clock else _ZONE_SLACK_S)


def exact_seconds(earlier: Stamp, later: Stamp) -> float | None:
    between = gap(earlier, later)
    return round(between.seconds, 3) if between and not between.slack else None


def surely_before(earlier: Stamp, later: Stamp, by_s: float = 0) -> bool:
    between = gap(earlier, later)
    return between is not None and between.seconds - between.slack > by_s
