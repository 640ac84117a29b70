"""GPUs whose memory in use keeps growing."""

import polars as pl

from gpusleuth.detectors.metrics.growth import History
from gpusleuth.detectors.metrics.points import kept
from gpusleuth.detectors.scan.lines import finding_at
from gpusleuth.detectors.scan.signals import NotesOf, Scanned
from gpusleuth.detectors.scan.steady import unless_steady
from gpusleuth.schemas.findings import Role

SIGNAL = "gpu_samples"

_GPU = ("node", "gpu_index", "gpu_uuid", "pci")
_READ = ("memory_used_bytes", "memory_total_bytes", "utilization_pct")
_CITED = ("position", "line", "time_ms", "clock")
_MOST_GPUS = 20_000
_FULL = 0.97
_GIB = 1 << 30
_IDLE_PCT, _WARM_UP_MS = 10, 60_000


def _is_warm(history: History, source_id: int, time_ms: int | None, use: float | None) -> bool:
    """Live readings are dense enough to show a model's loading and its first steps as growth."""
    if source_id or time_ms is None:
        return True
    if history.works_since_ms is None and (use is None or use >= _IDLE_PCT):
        history.works_since_ms = time_ms
    return history.works_since_ms is not None and time_ms - history.works_since_ms >= _WARM_UP_MS


def scan(rows: pl.DataFrame, notes_of: NotesOf) -> Scanned:
    used = pl.col("memory_used_bytes")
    rows = rows.select("batch", "source_id", "source", *_READ, *_GPU, *_CITED)
    # Only fast growth needs every reading.
    rows = unless_steady(rows.with_columns(gib=used // _GIB), notes_of, ["pci", "gib"])
    # A leak cannot show on a GPU that is full, as it stays while the other ranks wait.
    rows = rows.filter(used < _FULL * pl.col("memory_total_bytes").fill_null(float("inf")))
    values = rows["memory_used_bytes"].to_list()
    moments = rows.select("source_id", "time_ms", "utilization_pct").rows()
    gpus = rows.with_row_index().group_by("batch", "source", *_GPU, maintain_order=True)
    for batch, source, *gpu, indices in gpus.agg("index").iter_rows():
        notes, key = notes_of(batch, source), repr(gpu)
        if key not in notes and len(notes) >= _MOST_GPUS:
            continue
        history = kept(notes, key, History)
        for index in history.due(indices):
            # The process has gone. What was said of it stands, since it may have died of the leak.
            if history.values and values[index] < history.values[-1] / 2:
                history.start_again()
                history.said = history.works_since_ms = None
            if not _is_warm(history, *moments[index]):
                history.values = [values[index]]
                continue
            history.add(values[index])
            if (shape := history.shape()) or history.said:
                history.said = shape
                row = rows.row(index, named=True)
                figures = history.figures() | {"in_bytes": True, "since_ms": history.works_since_ms}
                start, end = history.values[0] / _GIB, values[index] / _GIB
                yield (
                    batch,
                    finding_at(
                        row,
                        "gpu_memory_growth",
                        Role.CONTEXT,
                        trusted=True,
                        line=None,
                        text=f"GPU {row['gpu_index']}: {start:.1f} GiB in use, later {end:.1f} GiB",
                        details=figures,
                        **{name: row[name] for name in _GPU[1:]},
                    ),
                )
