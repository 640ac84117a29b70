"""Delivery, with an engine whose state is simply every message that it has seen."""

import json

import pytest

from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.topics import MAX_MESSAGE_BYTES
from gpusleuth.sql.errors import BadDataError
from gpusleuth.stream_jobs import assignment as assignment_module
from gpusleuth.stream_jobs.assignment import Assignment
from gpusleuth.stream_jobs.checkpoints import Checkpoint, CheckpointLog
from gpusleuth.stream_jobs.records import Partition, Rejected
from gpusleuth.stream_jobs.tally import Tally
from tests.stream.support import messages, produce, record

PARTITION = Partition("gpusleuth.telemetry", 0)


class Memory:
    def __init__(self):
        self.seen = []

    def snapshot(self):
        if "unsaveable" in self.seen:
            raise OverflowError("cannot save")
        return json.dumps(self.seen).encode()

    def restore(self, snapshot):
        self.seen = json.loads(snapshot)


class Rig:
    """Both the stage and the group of an Assignment."""

    new_engine = Memory

    def __init__(self, broker, words):
        self.broker, self.published, self.committed, self.end = broker, [], {}, None
        self.tally, self.stored = Tally(), set()
        produce(broker.kafka, "telemetry", [word.encode() for word in words.split()])
        self.log = next(broker.read(PARTITION, broker.span(PARTITION)))

    def assign(self, partitions=(PARTITION,)):
        stages = {partition.topic: self for partition in partitions}
        return Assignment(partitions, stages, self.broker, self, 60, lambda: None, self.tally)

    def saved(self):
        offset, snapshot = CheckpointLog(self.broker, PARTITION).load()
        return offset, " ".join(json.loads(snapshot))

    def decode(self, records):
        words = [r.value.decode() for r in records if r.value != b"garbled"]
        return words, [Rejected(r, "unreadable") for r in records if r.value == b"garbled"]

    def store_input(self, words):
        if "X" in words:
            raise BadDataError("no X")
        self.stored |= set(words)

    def between(self, words, start, stop):
        return words[start:stop]

    def run(self, engine, words):
        outputs = []
        for word in words:
            engine.seen.append(word)
            if word == "poison":
                raise KeyError(word)
            outputs.append("".join(engine.seen))
        return outputs

    def publish(self, outputs):
        self.published += outputs
        return []

    def log_end(self, _):
        return self.end

    def commit(self, offsets):
        assert self.saved()[0] == offsets[PARTITION]
        self.committed |= offsets


@pytest.mark.parametrize(
    "polls", [[[0, 1], [0, 1, 2], [2, 3]], [[3]], [[0], [2], [3]], [[0, 1, 3]], [[1, 0, 1, 2, 3]]]
)
def test_repeats_are_skipped_and_gaps_are_filled_from_the_log(broker, polls):
    rig = Rig(broker, "a b c d")
    assignment = rig.assign()
    for offsets in polls:
        assignment.process([rig.log[offset] for offset in offsets])

    assert rig.published == ["a", "ab", "abc", "abcd"]


def test_a_gap_that_no_message_follows_is_filled_too(broker, monkeypatch):
    monkeypatch.setattr(assignment_module, "_STALL_SECONDS", 0)
    rig = Rig(broker, "a b")
    rig.end = 2
    rig.assign().tend()

    assert rig.published == ["a", "ab"]


def test_the_next_owner_resumes_at_the_checkpoint(broker):
    rig = Rig(broker, "a b c d")
    first = rig.assign()
    first.process(rig.log[:2])
    assert rig.committed == {}
    first.save()
    first.save()
    first.process(rig.log[2:3])

    rig.assign().process(rig.log)

    assert rig.published == ["a", "ab", "abc", "abc", "abcd"]
    assert rig.committed == {PARTITION: 2}
    assert len(messages(broker.kafka, "checkpoints")) == 1


def test_a_partition_that_is_not_assigned_is_left_alone(broker):
    rig = Rig(broker, "a")
    rig.assign().process([record(0, b"other")])

    assert rig.published == []


def test_a_recreated_topic_is_read_from_its_start(broker):
    rig = Rig(broker, "b")
    CheckpointLog(broker, PARTITION).save(Checkpoint(50, b'["a"]'))
    assignment = rig.assign()
    assignment.process(rig.log)
    assignment.save()

    assert rig.saved() == (1, "a b")


def test_a_log_that_shrinks_under_the_worker_is_an_error(broker):
    rig = Rig(broker, "a")
    assignment = rig.assign()
    assignment.process([*rig.log, rig.log[0]._replace(offset=1)])
    rig.end = 1

    with pytest.raises(UserError, match="has lost messages"):
        assignment.tend()


def test_bad_messages_go_to_the_dlq_and_leave_no_trace_in_the_state(broker):
    rig = Rig(broker, "a b poison garbled c poison d unsaveable")
    assignment = rig.assign()
    assignment.process(rig.log[:1])
    assignment.process(rig.log[1:7])
    assert rig.published == ["a", "ab", "abc", "abcd"]
    assignment.process(rig.log[7:])
    assignment.save()

    assert rig.saved() == (8, "a b c d")
    letters = {int(dict(m.headers())["offset"]): m for m in messages(broker.kafka, "dlq")}
    assert {offset: letter.value() for offset, letter in letters.items()} == {
        2: b"poison",
        3: b"garbled",
        5: b"poison",
        7: b"unsaveable",
    }
    assert dict(letters[2].headers()) == {
        "reason": b"the engine failed: KeyError: 'poison'",
        "topic": b"gpusleuth.telemetry",
        "partition": b"0",
        "offset": b"2",
        "size": b"6",
    }


def test_what_the_store_refuses_is_set_aside_and_judged_all_the_same(broker):
    rig = Rig(broker, "a garbled X b c X d")
    rig.assign().process(rig.log)

    assert rig.stored == set("abcd")
    assert rig.published[-1] == "aXbcXd"
    headers = [dict(letter.headers()) for letter in messages(broker.kafka, "dlq")]
    assert [(each["offset"], each["reason"]) for each in headers] == [
        (b"1", b"unreadable"),
        (b"2", b"no X"),
        (b"5", b"no X"),
    ]
    assert (rig.tally.messages, rig.tally.dead_letters) == (7, 3)


@pytest.mark.parametrize("is_delivered", [True, False])
def test_a_backlog_gives_way_to_the_other_partitions(broker, monkeypatch, is_delivered):
    monkeypatch.setattr(assignment_module, "_SHARE_BYTES", 2)
    monkeypatch.setattr(assignment_module, "_STALL_SECONDS", 0)
    rig, quiet = Rig(broker, "a b c d e f"), Partition("gpusleuth.findings", 0)
    if is_delivered:
        quiet = PARTITION._replace(number=1)
    produce(broker.kafka, quiet.topic.split(".")[1], [b"z"], partition=quiet.number)
    rig.log_end = {quiet: 1}.get
    assignment = rig.assign([PARTITION, quiet])

    assignment.process(rig.log + next(broker.read(quiet, range(1))) * is_delivered)

    assert rig.published == ["a", "ab", "z", "abc", "abcd", "abcde", "abcdef"]


@pytest.mark.parametrize(("behind_s", "read"), [(100, ["a", "z"]), (200, ["a", "z", "ab"])])
def test_a_partition_that_trails_another_is_read_without_waiting_for_faust(broker, behind_s, read):
    rig, other = Rig(broker, "a b"), PARTITION._replace(number=1)
    rig.log_end = {PARTITION: 2}.get
    assignment = rig.assign([PARTITION, other])
    first = rig.log[0]
    later_ms = first.timestamp_ms + 1000 * behind_s
    assignment.process([first, first._replace(partition=other, timestamp_ms=later_ms, value=b"z")])

    assignment.tend()

    assert rig.published == read


def test_a_partition_is_served_for_as_long_as_faust_is_held_up(broker, monkeypatch):
    monkeypatch.setattr(assignment_module, "_STALL_SECONDS", 0)
    rig = Rig(broker, "a")
    rig.end = 1
    assignment = rig.assign()
    assert assignment.positions()[0].lag == 1
    assignment.tend()
    produce(broker.kafka, "telemetry", [b"b"])
    assignment.tend()

    assert rig.published == ["a", "ab"]
    assert assignment.positions()[0].lag == 0


def test_a_dead_letter_too_large_for_kafka_is_cut(broker):
    huge = record(0, bytes(3_000_000))._replace(key=bytes(500_000))
    broker.send([Rejected(huge, "\udc80" * 2_000_000).dead_letter("gpusleuth.dlq")])

    (letter,) = messages(broker.kafka, "dlq")
    assert len(letter.value()) == MAX_MESSAGE_BYTES
    assert dict(letter.headers())["size"] == b"3000000"


@pytest.mark.parametrize(("backlog", "read"), [(2, ["a", "ab"]), (1, [])])
def test_a_partition_with_a_backlog_waits_longer_for_its_turn(broker, monkeypatch, backlog, read):
    monkeypatch.setattr(assignment_module, "_STALL_SECONDS", 0)
    monkeypatch.setattr(assignment_module, "_BACKLOG_MESSAGES", backlog)
    rig = Rig(broker, "a b")
    rig.end = 2

    rig.assign().tend()

    assert rig.published == read
