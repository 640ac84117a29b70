"""A training's metrics as JSON Lines, a JSON array, or Transformers' `trainer_state.json`."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.errors import UserError
from gpusleuth.shippers.readers.file import SavedFile
from gpusleuth.shippers.readers.interface import Format
from gpusleuth.shippers.readers.metric_rows import Record, chunks_of, flat, is_of_training

_LINES, _STATE = Format("metrics-jsonl", "job"), Format("trainer-state", "job")
_ARRAY = Format("metrics-json", "job")
_LINES_CHECKED = 50
_MAX_LINES_ABOVE = 3
_MAX_STATE_CHARS = 128 << 20
_HISTORY = re.compile(r'"log_history"\s*:\s*\[')
_ARRAY_START = re.compile(r"\A\s*\[(?=\s*\{)")
_NEXT_ENTRY = re.compile(r"\s*,?\s*(?=\{)")
_MESSAGES = {"log", "msg", "message", "MESSAGE"}


def _record(line: str) -> dict[str, Any] | None:
    """Python's parser takes the bare NaN and Infinity that its writer prints."""
    try:
        record = json.loads(line) if line.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        return None
    return record and flat(record)


def _first_object(lines: list[str]) -> int | None:
    starts = (n for n, line in enumerate(lines[: _MAX_LINES_ABOVE + 1]) if line.lstrip()[0] == "{")
    return next(starts, None)


def recognise(file: SavedFile) -> Format | None:
    head = "\n".join(file.sample[:_LINES_CHECKED])
    if any(is_of_training(first) for _, first in islice(_entries(head, _ARRAY_START), 1)):
        return _ARRAY
    if (start := _first_object(file.sample)) is None:
        return None
    if _HISTORY.search(head):
        return _STATE
    lines = file.sample[start:]
    # The very last line may have been cut off. Any other text makes the file a log.
    *ending, last = (file.last_lines() or lines)[-_LINES_CHECKED:]
    if not last.lstrip().startswith("{"):
        return None
    records = [_record(line) for line in (*lines[:-1][:_LINES_CHECKED], *ending) or lines]
    if all(record and _MESSAGES.isdisjoint(record) for record in records):
        return _LINES if any(is_of_training(record or {}) for record in records) else None
    return None


def _whole_text(file: SavedFile) -> str:
    lines, size = [], 0
    for _, line in file.numbered_lines():
        lines.append(line)
        if (size := size + len(line)) > _MAX_STATE_CHARS:
            raise UserError(f"metrics in one JSON value of more than {_MAX_STATE_CHARS >> 20} MiB")
    return "\n".join(lines)


def _entries(text: str, opening: re.Pattern[str]) -> Iterator[Record]:
    """Entry by entry, so that a file that was cut off gives what it has."""
    decoder = json.JSONDecoder()
    at = start.end() if (start := opening.search(text)) else len(text)
    while entry := _NEXT_ENTRY.match(text, at):
        try:
            record, at = decoder.raw_decode(text, entry.end())
        except (ValueError, RecursionError):
            return
        yield None, flat(record)


def read(file: SavedFile, format: Format, shared: Row) -> Iterator[Chunk]:
    if format != _LINES:
        opening = _HISTORY if format == _STATE else _ARRAY_START
        return chunks_of(_entries(_whole_text(file), opening), shared)
    lines = file.numbered_lines()
    return chunks_of(((n, record) for n, line in lines if (record := _record(line))), shared)
