"""Helpers that read whole frames."""

import polars as pl
import pytest

from gpusleuth.detectors.frames import spans_of, tuples_of, with_printed_ranks


@pytest.mark.parametrize("prefix", ["", "3: ", "17:", "gpu7 12: ", "[default0]:"])
@pytest.mark.parametrize("rank", [0, 7, 42, 32767, 9999999])
def test_a_printed_rank_is_read_whatever_label_comes_before_it(prefix, rank):
    logs = pl.DataFrame({"text": [f"{prefix}[rank{rank}]: 5 of [rank1]: 9"] * 2, "rank": [None, 3]})
    assert with_printed_ranks(logs)["rank"].to_list() == [rank, 3]


@pytest.mark.parametrize("text", ["", "[rank]: a", "[rank12345678]: a", "it waits for [rank3]: a"])
def test_other_lines_get_no_rank(text):
    logs = pl.DataFrame({"text": [text], "rank": pl.Series([None], dtype=pl.Int32)})
    assert with_printed_ranks(logs)["rank"].to_list() == [None]


@pytest.mark.parametrize("height", [0, 1, 4001])
def test_tuples_are_the_rows(height):
    frame = pl.DataFrame({"a": range(height)}).with_columns(b=pl.col("a").cast(pl.String))
    assert list(tuples_of(frame)) == frame.rows()


def test_spans_hold_each_keys_rows():
    assert spans_of(pl.Series([4, 4, 0, 9])) == {4: range(2), 0: range(2, 3), 9: range(3, 4)}
    assert spans_of(pl.Series([], dtype=pl.UInt32)) == {}
