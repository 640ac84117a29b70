"""Thins a live source's readings while they say the same, before any becomes a Python object."""

from collections.abc import Sequence

import polars as pl

from gpusleuth.detectors.frames import tuples_of
from gpusleuth.detectors.scan.signals import NotesOf

_ONE_IN = 16
# So many ticks are all kept: after trouble, and at the start or after any other change.
_AFTER_TROUBLE, _AFTER_CHANGE = 60, 3
_KEY = "steady"


def unless_steady(
    rows: pl.DataFrame, notes_of: NotesOf, telling: Sequence[str], trouble: pl.Expr | None = None
) -> pl.DataFrame:
    """A batch is steady if its `telling` columns are as in the last, and no row shows `trouble`.

    Rows of saved files are all kept.
    """
    is_wanted = pl.col("source_id") != 0
    groups = rows.with_row_index().group_by("batch", "source", maintain_order=True)
    ticks = groups.agg(
        # Another release of polars may hash differently, which only counts as one change.
        pl.struct(telling).hash().sum().alias("state"),
        (is_wanted if trouble is None else is_wanted | trouble).any(),
        "index",
    )
    kept, at_first = [], _AFTER_CHANGE if trouble is None else _AFTER_TROUBLE
    for batch, source, state, is_troubled in tuples_of(ticks.drop("index")):
        notes = notes_of(batch, source)
        before, due = notes.get(_KEY) or (state, at_first)
        if is_troubled:
            due = _AFTER_TROUBLE
        elif state != before:
            due = max(due, _AFTER_CHANGE)
        elif due <= 1 - _ONE_IN:
            due = 1
        notes[_KEY] = state, due - 1
        kept.append(due > 0)
    if all(kept):
        return rows
    return rows[ticks["index"].filter(pl.Series(kept)).explode().sort()]
