"""Delimited tables as people save them: comma, semicolon or tab, often with something above."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpusleuth.shippers.readers.file import SavedFile

_DELIMITERS = "\t;,"
# Room above the header for a pasted prompt or a title.
_MAX_LINES_ABOVE = 5
_ROWS_CHECKED = 20
_NAME = re.compile(r"[^\d\s=\[{][^={}]{0,199}|\d+[A-Za-z_/-][\w/ .]*")
_NUMBER = re.compile(r"[-+]?(?:(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)", re.I)
_GROUPED = re.compile(r"[-+]?\d{1,3}(?:(?:,\d{3})+\.\d+|(?:,\d{3}){2,})")
_GROUPED_BY_POINTS = re.compile(r"[-+]?\d{1,3}(?:\.\d{3})+,\d+")


class _Header(NamedTuple):
    delimiter: str
    names: list[str]


def number(cell: str) -> float | None:
    """The cell's value, NaN and infinity included. A lone comma is a decimal comma."""
    cell = cell.strip()
    if _NUMBER.fullmatch(cell):
        return float(cell.replace(",", "."))
    if _GROUPED.fullmatch(cell):
        return float(cell.replace(",", ""))
    if _GROUPED_BY_POINTS.fullmatch(cell):
        return float(cell.replace(".", "").replace(",", "."))
    return None


def split_cells(line: str, delimiter: str) -> list[str]:
    """One line's cells, without quotes and padding."""
    if '"' in line:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            return []
    else:
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def _are_names(cells: Sequence[str]) -> bool:
    names = [cell for cell in cells if cell]
    # pandas leaves its index column unnamed, but a spreadsheet pads a title with many blanks.
    return len(names) >= max(2, len(cells) - 2) and all(
        _NAME.fullmatch(name) and number(name) is None for name in names
    )


def _header(sample: Sequence[str]) -> _Header | None:
    for index, line in enumerate(sample[: _MAX_LINES_ABOVE + 1]):
        below = sample[index + 1 : index + 1 + _ROWS_CHECKED]
        for delimiter in _DELIMITERS:
            if delimiter not in line or not _are_names(names := split_cells(line, delimiter)):
                continue
            rows = [split_cells(each, delimiter) for each in below]
            # A prompt or a title may hold as many commas as the header under it.
            if not rows or (rows[0] != names and _are_names(rows[0]) and _has_numbers(rows[1:2])):
                continue
            fitting = sum(len(row) == len(names) for row in rows)
            if len(rows[0]) == len(names) and fitting >= 0.75 * (len(rows) - 1):
                return _Header(delimiter, names)
    return None


def _has_numbers(rows: Sequence[Sequence[str]]) -> bool:
    return any(number(cell) is not None for row in rows for cell in row)


def header_of(file: SavedFile) -> list[str] | None:
    """The column names, if the file is a delimited table. Leaves the file unread."""
    header = _header(file.sample)
    return header.names if header else None


def rows_of(file: SavedFile) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and cells, without repeated headers and rows that were cut off."""
    if not (header := _header(file.sample)):
        return
    delimiter, names = header
    started = False
    for line_number, line in file.numbered_lines():
        cells = split_cells(line, delimiter)
        if cells == names:
            started = True
        elif started and len(cells) == len(names) and any(cells):
            yield line_number, dict(zip(names, cells, strict=True))
