"""How polls are joined into the worker's turns."""

import asyncio
from types import SimpleNamespace

import pytest

from gpusleuth.stream_jobs import faust_app
from gpusleuth.stream_jobs.records import Partition, Record


class Polls:
    """A Faust stream whose polls are all waiting."""

    def __init__(self, polls):
        self.channel = SimpleNamespace(queue=asyncio.Queue())
        for poll in polls:
            self.channel.queue.put_nowait(poll)

    async def __aiter__(self):
        while not self.channel.queue.empty():
            yield self.channel.queue.get_nowait()


def turns_of(*polls):
    """A poll, like a turn, is written as the partition of each message."""

    def records(poll):
        return [Record(Partition("t", int(number)), 0, 0, None, b".") for number in poll]

    async def gather():
        return [turn async for turn in faust_app._gathered(Polls(map(records, polls)), 0)]

    turns = asyncio.run(gather())
    return ["".join(str(record.partition.number) for record in turn) for turn in turns]


@pytest.mark.parametrize(
    ("polls", "turns"),
    [
        (("000", "011", "111", "122"), ["0000", "11111", "122"]),
        (("000", "000", "000"), ["000000", "000"]),
        (("000", "011"), ["000011"]),
        (("01",), ["01"]),
    ],
)
def test_a_backlogs_turn_ends_with_a_partition_and_nothing_is_left_waiting(
    monkeypatch, polls, turns
):
    monkeypatch.setattr(faust_app, "_TURN_BYTES", 5)
    assert turns_of(*polls) == turns
