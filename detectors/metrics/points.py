"""Lines that hold metrics, in one form whether they came from a log or from a table.

Beside a log line's own fields they have `lower`, the part that holds the numbers in lower case,
`part`, the same as it was printed, `rare`, the same again if it holds a rare word and else
empty, and `bar`, the count of the last progress bar before it.

A frame holds many runs, each one source's lines of one batch, since a call into polars costs more
than a live run's few lines do. It is sorted by `run`, which is the index of the source's notes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import polars as pl

from gpusleuth.detectors.frames import spans_of
from gpusleuth.detectors.metrics import names
from gpusleuth.detectors.scan.lines import MAX_QUOTE, line_finding
from gpusleuth.detectors.scan.prefixes import speaker_of
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.findings import Finding, Role

StateT = TypeVar("StateT", bound=msgspec.Struct)

Notes = Sequence[dict[str, Any]]
# Each finding with its run.
Found = Iterator[tuple[int, Finding]]

LOWER, RARE = pl.col("lower"), pl.col("rare")
_TEXT, _PART = pl.col("text"), pl.col("part")
_IF_RARE = pl.when(LOWER.str.contains(names.RARE_WORDS)).then(LOWER).otherwise(pl.lit(""))
_RECORD = ("batch", "source", "rank", "node", "pid", "line", "step")


def kept(notes: dict[str, Any], key: str, shape: type[StateT]) -> StateT:
    """A summary's state, which a checkpoint gives back as plain data."""
    state = notes.get(key, {})
    if not isinstance(state, shape):
        notes[key] = state = msgspec.convert(state, shape)
    return state


def has_rare(points: pl.DataFrame) -> bool:
    """Polars keeps only 32 patterns compiled, so one that is not tried leaves room."""
    return bool((points["rare"] != "").any())


def holding(points: pl.DataFrame, pattern: str) -> pl.Expr:
    """Whether each line matches a pattern that needs a rare word."""
    return RARE.str.contains(pattern) if has_rare(points) else RARE.is_null()


def _count_in(points: pl.DataFrame, pattern: str) -> pl.Expr:
    return (RARE.str.extract(pattern) if has_rare(points) else RARE).cast(pl.Int64, strict=False)


def in_runs(lines: pl.DataFrame, series: str) -> tuple[pl.DataFrame, list[tuple[int, str | None]]]:
    """Adds `run`, and gives each run's batch and series."""
    if lines["batch"].n_unique() == lines[series].n_unique() == 1:
        return lines.with_columns(run=pl.lit(0, pl.UInt32)), [lines.select("batch", series).row(0)]
    runs = lines.select("batch", series).unique(maintain_order=True)
    keys = runs.with_row_index("run")
    lines = lines.join(keys, ["batch", series], nulls_equal=True, maintain_order="left")
    return lines.sort("run", maintain_order=True), runs.rows()


def each_run(
    scan: Callable[[pl.DataFrame, dict[str, Any]], Iterator[Finding]],
    points: pl.DataFrame,
    notes: Notes,
) -> Found:
    """For lines that are rare enough to be taken a run at a time."""
    for run, span in spans_of(points["run"]).items():
        yield from ((run, found) for found in scan(points[span.start : span.stop], notes[run]))


def of_log(lines: pl.DataFrame, notes: Notes) -> pl.DataFrame:
    points = lines.with_columns(part=_TEXT)
    if lines["text"].str.contains("\r", literal=True).any():
        points = lines.with_columns(part=_TEXT.str.split("\r")).explode("part")
    points = points.with_columns(lower=_PART.str.to_lowercase()).with_columns(rare=_IF_RARE)
    points = points.with_columns(bar=_count_in(points, names.BAR))
    latest: dict[int, int] = {}
    if points["bar"].count():
        points = points.with_columns(pl.col("bar").forward_fill().over("run"))
        latest = dict(points.drop_nulls("bar").select("run", "bar").iter_rows())
    earlier = []
    for run, own in enumerate(notes):
        earlier.append(own.get("bar"))
        own["bar"] = latest.get(run, earlier[-1])
    before = pl.Series(earlier, dtype=pl.Int64).gather(points["run"])
    return points.with_columns(pl.col("bar").fill_null(before))


def of_table(metrics: pl.DataFrame) -> pl.DataFrame:
    """Each record's values as one line, so that a name means the same in a log and in a table."""
    value = pl.col("value").cast(pl.String).str.strip_suffix(".0")
    step = pl.format("step {}: ", "step").fill_null("")
    return (
        metrics.with_columns(record=pl.struct(_RECORD).rle_id())
        .group_by("record", maintain_order=True)
        .agg(
            pl.exclude("name", "value").first(),
            values=pl.format("{}={}", "name", value).str.join(", "),
        )
        .with_columns(text=step + pl.col("values"), line=None, channel=pl.lit("job"))
        .with_columns(part=_TEXT, lower=_TEXT.str.to_lowercase(), bar=pl.col("step"))
        .with_columns(rare=_IF_RARE)
    )


def with_speakers(points: pl.DataFrame) -> pl.DataFrame:
    """Adds `named`, the rank that the line is about, and `who`, which tells processes apart."""
    prefix = _TEXT.str.extract(names.LAUNCHER_PREFIX, 0).str.strip_chars()
    named = pl.coalesce(_count_in(points, names.RANK), _count_in(points, names.BARE_RANK))
    return points.with_columns(named=named.cast(pl.Int32)).with_columns(
        who=pl.coalesce(pl.col("named").cast(pl.String), prefix, pl.col("rank").cast(pl.String))
    )


def by_speaker(points: pl.DataFrame) -> Iterator[tuple[int, str | None, list[int]]]:
    """Each run's speakers, with the indices of their lines."""
    indexed = points.select("run", "who").with_row_index()
    yield from indexed.group_by("run", "who", maintain_order=True).agg("index").iter_rows()


def step_of(point: Row) -> int | None:
    step = names.step_in(point["lower"])
    return point["bar"] if step is None else step


def cited(point: Row, kind: str, role: Role) -> Finding:
    finding = line_finding(point, speaker_of(point["text"]), kind, role)
    finding.text = point["part"].strip()[:MAX_QUOTE]
    named = point.get("named")
    if named is not None and named != finding.rank:
        # One rank often prints the figures of all, and its prefix says nothing of theirs.
        finding = of_whole_source(finding)
    finding.rank = finding.rank if named is None else named
    return finding


def of_whole_source(finding: Finding) -> Finding:
    return msgspec.structs.replace(
        finding, node=None, rank=None, local_rank=None, task=None, pid=None
    )
