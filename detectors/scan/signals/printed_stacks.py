"""Stacks in a job's log: faulthandler's and py-spy's dumps, and tracebacks of stopped ranks."""

import re
from typing import Any

import polars as pl

from gpusleuth.detectors.jobs.activity import Activity, describe
from gpusleuth.detectors.scan.lines import line_finding
from gpusleuth.detectors.scan.prefixes import Speaker, speaker_of
from gpusleuth.detectors.scan.signals import NotesOf, Scanned
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.findings import Finding, Role

SIGNAL = "logs"

_OPENERS = ("most recent call", "Thread ", "Process ", "Stack trace of the failed")
_ENDINGS = ("KeyboardInterrupt", "SystemExit", "SignalException", "Error:")
_SAMPLED = r"\.py:[0-9]+\)?$"
_MOST_OPEN = 2048
_MOST_FRAMES = 60

_OPENING = re.compile(
    r"(?P<traceback>Traceback \(most recent call last\))|(?P<collective>Stack trace of the failed)"
    r"|(?P<dump>(?:[Tt]hread 0x\w+.*|Stack) \(most recent call first\)"
    r"|^Thread \w+ \((?:idle|active))"
)
_PROCESS = re.compile(r"Process (\d{1,9}): ")
_FRAMES = (
    re.compile(r'File "(?P<file>[^"]{1,300})", line (?P<line>\d+),? in (?P<function>\S{1,200})'),
    re.compile(r"^\s+(?P<function>\S{1,200}) \((?P<file>[^()\s]{1,300}):(?P<line>\d+)\)$"),
    re.compile(r"#\d+ (?P<function>\S{1,200}) from (?P<file>\S{1,300}):(?P<line>\d+)"),
)
_INTERRUPTED = re.compile(r"\s*(?:[\w.]+\.)?(?:KeyboardInterrupt|SystemExit|SignalException)\b")
_RAISED = re.compile(r"\s{0,2}[\w.]*Error:")
_CITED = ("line", "position", "text", "time_ms", "clock")


def scan(rows: pl.DataFrame, notes_of: NotesOf) -> Scanned:
    text = pl.col("text")
    sources = rows.select(pl.struct("batch", "source").rle().struct.field("value").struct.unnest())
    is_open = any(notes_of(batch, source).get("open") for batch, source in sources.rows())
    if not is_open and not rows.select(text.str.contains("|".join(_OPENERS)).any()).item():
        return
    telling = text.str.contains("|".join((*_OPENERS, *_ENDINGS, 'File "', _SAMPLED)))
    for row in rows.filter(telling & (pl.col("channel") == "job")).iter_rows(named=True):
        if found := _follow(row, speaker_of(row["text"]), notes_of(row["batch"], row["source"])):
            yield row["batch"], found


def _follow(row: Row, speaker: Speaker, notes: dict[str, Any]) -> Finding | None:
    stacks, pids = notes.setdefault("open", {}), notes.setdefault("pids", {})
    body, label = speaker.body, speaker.label
    if opening := _OPENING.search(body):
        stacks.pop(label, None)
        if len(stacks) < _MOST_OPEN:
            pid = pids.get(label) if "most recent" not in body else None
            stacks[label] = {"origin": opening.lastgroup, "frames": [], "pid": pid}
        return None
    if (process := _PROCESS.match(body)) and (label in pids or len(pids) < _MOST_OPEN):
        pids[label] = int(process[1])
    # PyTorch puts its prefix only on the first line of a collective's stack.
    if label not in stacks and body.startswith("#"):
        label = next((key for key in reversed(stacks) if stacks[key]["origin"] == "collective"), "")
    if not (stack := stacks.get(label)):
        return None
    if frame := next(filter(None, (pattern.search(body) for pattern in _FRAMES)), None):
        _add_frame(stack, frame, row)
        # Only the main thread's stack reaches down to the script.
        if stack["origin"] != "traceback" and frame["function"] == "<module>":
            return _finding(stacks.pop(label), row)
    elif stack["origin"] == "traceback" and _INTERRUPTED.match(body):
        return _finding(stacks.pop(label) | {"origin": "signal"}, row)
    elif stack["origin"] == "traceback" and _RAISED.match(body):
        found = _finding(stacks.pop(label), row)
        return found if found and found.details["activity"] == Activity.COMMUNICATING else None
    return None


def _add_frame(stack: dict[str, Any], frame: re.Match[str], row: Row) -> None:
    frames, outermost_first = stack["frames"], stack["origin"] == "traceback"
    if outermost_first or not frames:
        stack["cited"] = {name: row[name] for name in _CITED}
    if len(frames) >= _MOST_FRAMES:
        del frames[_MOST_FRAMES // 2]
    entry = f"{frame['function']} ({frame['file']}:{frame['line']})"
    frames.insert(0 if outermost_first else len(frames), entry)


def _finding(stack: dict[str, Any], last_row: Row) -> Finding | None:
    if not (described := describe(stack["frames"])):
        return None
    row = last_row | stack["cited"]
    found = line_finding(row, speaker_of(row["text"]), "stack", Role.CONTEXT)
    found.variant, found.details = described
    found.details |= {"origin": stack["origin"], "as_of": row["position"]}
    found.pid = stack["pid"] or found.pid
    return found
