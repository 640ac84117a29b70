"""Where each sampled process's main thread was."""

import polars as pl

from gpusleuth.detectors.jobs.activity import describe
from gpusleuth.detectors.scan.lines import finding_at
from gpusleuth.detectors.scan.signals import NotesOf, Scanned
from gpusleuth.schemas.findings import Role

SIGNAL = "stacks"


def scan(rows: pl.DataFrame, notes_of: NotesOf) -> Scanned:
    # Probes sample a process that is slow, not one that hangs. Their stacks belong to chains.
    rows = rows.filter(pl.col("source").ne_missing("probes"))
    # A thread with no name stands in only for a main thread that py-spy could not name either.
    named = pl.col("thread").eq_missing("MainThread")
    is_main = named | (pl.col("thread").is_null() & ~named.any().over("batch", "source", "pid"))
    for row in rows.filter(is_main).iter_rows(named=True):
        frames = row["frames"].splitlines()
        if described := describe(frames):
            variant, details = described
            found = finding_at(row, "stack", Role.CONTEXT, variant=variant, text=frames[0])
            found.details = details | {"origin": "sample"}
            yield row["batch"], found
