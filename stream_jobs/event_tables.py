"""Batches as the store takes them."""

from collections.abc import Iterator

import polars as pl
import pyarrow as pa

from gpusleuth.detectors.frames import Telemetry, with_printed_ranks


def event_tables(telemetry: Telemetry) -> Iterator[tuple[str, pa.Table]]:
    """Each signal's rows, with the fields of their batch."""
    headers = telemetry.headers
    # By way of polars: given a list, pyarrow would import pandas.
    envelopes = pl.DataFrame(
        {
            "cluster": [header.cluster for header in headers],
            "replay": [header.replay or "" for header in headers],
            "origin": [header.node for header in headers],
            "epoch": [header.epoch for header in headers],
            "seq": [header.seq for header in headers],
            "received_ms": telemetry.appended_ms,
        }
    ).to_arrow()
    for signal, frame in telemetry.frames.items():
        rows = telemetry.as_decoded.get(signal) or frame.drop("batch").to_arrow()
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        if signal == "logs":
            columns["rank"] = with_printed_ranks(frame.select("rank", "text"))["rank"].to_arrow()
        batches = frame["batch"].to_arrow()
        # A signal's own field of the same name wins.
        for name in (name for name in envelopes.column_names if name not in columns):
            columns[name] = envelopes[name].take(batches)
        yield signal, pa.table(columns)
