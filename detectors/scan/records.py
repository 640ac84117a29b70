"""Findings from the signals that are already structured."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import polars as pl

from gpusleuth.detectors.scan import signals
from gpusleuth.detectors.scan.signals import NotesOf, Scanned
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.discovery import modules_in
from gpusleuth.schemas.findings import RankSnapshot

# What a device did before a reboot must not be reported again after it.
_OF_DEVICES = ("gpu_samples", "port_samples", "pci_samples")


def scan_records(
    frames: dict[str, pl.DataFrame], notes_of: NotesOf, boot_of: Callable[[int], str | None]
) -> Scanned:
    @cache
    def notes_of_boot(batch: int, source: str | None) -> dict[str, Any]:
        return notes_of(batch, f"{source or ''} {boot_of(batch) or ''}")

    for scanner in modules_in(signals):
        if scanner.SIGNAL in frames:
            notes = notes_of_boot if scanner.SIGNAL in _OF_DEVICES else notes_of
            yield from scanner.scan(frames[scanner.SIGNAL], _own_notes(notes, scanner.__name__))


def _own_notes(notes_of: NotesOf, module: str) -> NotesOf:
    name = module.rpartition(".")[2]
    return lambda batch, source: notes_of(batch, source).setdefault(name, {})


def _rows(frame: pl.DataFrame) -> list[Row]:
    """Equal values are one object, since a large job's rows are all held at once."""
    rows = [first.copy() for first in frame.head(1).to_dicts() * len(frame)]
    for column in frame:
        if column.n_unique() > 1:
            name, values = column.name, column.to_list()
            for row, value in zip(rows, map({}.setdefault, values, values), strict=True):
                row[name] = value
    return rows


def scan_dumps(frames: dict[str, pl.DataFrame]) -> Iterator[tuple[int, RankSnapshot]]:
    """Each dump, joined with its groups and operations."""
    if "dumps" not in frames:
        return
    snapshots = {
        (row.pop("batch"), row["source_id"]): RankSnapshot(row)
        for row in frames["dumps"].iter_rows(named=True)
    }
    for signal, field in (("progress", "groups"), ("operations", "operations")):
        if signal in frames:
            rows = _rows(frames[signal].drop("batch"))
            for batch, row in zip(frames[signal]["batch"].to_list(), rows, strict=True):
                if snapshot := snapshots.get((batch, row["source_id"])):
                    getattr(snapshot, field).append(row)
    yield from ((batch, snapshot) for (batch, _), snapshot in snapshots.items())
