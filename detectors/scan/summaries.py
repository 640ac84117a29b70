"""One running summary for each device that a source samples, sent when it has news."""

from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from gpusleuth.detectors.frames import tuples_of
from gpusleuth.detectors.scan.lines import MAX_DETAIL, finding_at
from gpusleuth.detectors.scan.signals import NotesOf, Scanned
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.findings import Detail, Finding, Role, Stamp

_MOST_DEVICES = 100_000
# A live counter's growth is measured over at most this long, so that a trickle never adds up.
_LIVE_SPAN_MS = 86_400_000
# A live level is news once it is this far from what was last sent.
_NEWS_SHARE = 0.15

# A row's levels and states, given the device's own notes. None keeps the earlier value.
States = Callable[[Row, dict[str, Any]], dict[str, Detail]]


def summarise(
    rows: pl.DataFrame,
    notes_of: NotesOf,
    kind: str,
    name_of: Callable[[Row], str],
    states_of: States,
    counters: Sequence[str],
) -> Scanned:
    """The details hold the states, each counter, and its first reading as `<counter>_from`."""
    news: dict[tuple[object, ...], tuple[Row, str, Stamp, dict[str, Detail]]] = {}
    columns = rows.columns
    for values in tuples_of(rows):
        row = dict(zip(columns, values, strict=True))
        devices, name = notes_of(row["batch"], row["source"]), name_of(row)
        key = f"{row['node']}/{name}"
        if key not in devices and len(devices) >= _MOST_DEVICES:
            continue
        notes = devices.setdefault(key, {"details": {"readings": 0}, "sent": {}, "own": {}})
        details = notes["details"]
        _count(row, notes, counters)
        for state, value in states_of(row, notes["own"]).items():
            if value is not None:
                details[state] = value[:MAX_DETAIL] if isinstance(value, str) else value
        # A saved file ends, so its last word is wanted whatever it says.
        if row["source_id"] or _has_news(details, notes["sent"], counters):
            notes["sent"] = dict(details)
            news[row["batch"], row["source"], key] = (
                row,
                name,
                Stamp(*notes["since"]),
                notes["sent"],
            )
    for row, name, since, details in news.values():
        yield row["batch"], _finding(row, kind, name, since, details)


def _count(row: Row, notes: dict[str, Any], counters: Sequence[str]) -> None:
    details, since = notes["details"], notes.get("since")
    read = {name: row[name] for name in counters if row[name] is not None}
    was_reset = any(value < details.get(name, 0) for name, value in read.items())
    is_old = (
        since and not row["source_id"] and (row["time_ms"] or 0) - (since[0] or 0) > _LIVE_SPAN_MS
    )
    if not since or was_reset or is_old:
        notes["since"], details["readings"] = [row["time_ms"], row["clock"]], 0
        details |= {f"{name}_from": value for name, value in read.items()}
    details["readings"] += bool(read)
    for name, value in read.items():
        if name not in details:
            details |= {name: value, f"{name}_from": value}
    details |= read


def _has_news(now: dict[str, Any], sent: dict[str, Any], counters: Sequence[str]) -> bool:
    for name, value in now.items():
        before = sent.get(name)
        if before == value:
            continue
        if before is None:
            return True
        if name == "readings":
            changed = (value > 1) != (before > 1)
        elif name in counters:
            changed = value - before > _NEWS_SHARE * (before - now[f"{name}_from"])
        elif isinstance(value, float):
            changed = abs(value - before) > _NEWS_SHARE * abs(before)
        else:
            changed = value != before
        if changed:
            return True
    return False


def _finding(row: Row, kind: str, name: str, since: Stamp, details: dict[str, Detail]) -> Finding:
    device = {field: row.get(field) for field in ("pci", "gpu_index", "gpu_uuid")}
    details = details | {"as_of": row["position"]}
    found = finding_at(
        row, kind, Role.CLUE, variant=name, trusted=True, line=None, details=details, **device
    )
    found.first = since
    return found
