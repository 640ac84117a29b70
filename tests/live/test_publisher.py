import itertools
import logging
import signal
import sys

import pytest

from gpusleuth.schemas.batch import BatchHeader, Block, batch_record
from gpusleuth.schemas.codec import own_codec
from gpusleuth.schemas.topics import MAX_MESSAGE_BYTES
from gpusleuth.shippers import courier
from gpusleuth.shippers.packing import message, pack
from gpusleuth.shippers.publisher import Publisher
from tests.live.helpers import pick
from tests.services.processes import Process, free_ports, wait_until

CODEC = own_codec("NodeBatch")
HEADER = BatchHeader(cluster="c", node="n", epoch=1, seq=2, watermark_ms=3, replay="r")


def lines(texts):
    return Block("logs", {"text": texts, "position": range(len(texts))}, {"channel": "job"})


def a_dump(number, operations):
    shared = {"source_id": number, "group": "0", "name": "all_reduce" * 10}
    return [
        Block("dumps", {"entries": [operations]}, {"source_id": number}),
        Block("operations", {"seq": range(operations)}, shared),
    ]


def packed(chunks):
    messages = [message(HEADER, parts) for parts, _ in pack(chunks)]
    assert max(map(len, messages)) < MAX_MESSAGE_BYTES
    return list(map(CODEC.decode, messages))


def test_packing_gives_the_codecs_bytes():
    chunks = [[lines(["é"] * 2500)], a_dump(1, 70), [], [lines([])], [lines(["b"])]]
    [(parts, is_last)] = pack(chunks)
    assert is_last
    assert message(HEADER, parts) == CODEC.encode(batch_record(HEADER, itertools.chain(*chunks)))


def test_a_dump_stays_in_one_message():
    batches = packed(a_dump(number, 3000) for number in range(6))
    assert len(batches) > 1
    for batch in batches:
        assert len(batch["operations"]) == 3000 * len(batch["dumps"])


def test_what_can_never_fit_is_cut_short():
    batches = packed([a_dump(1, 20_000), [lines(["€" * MAX_MESSAGE_BYTES, "\udc80"])]])
    assert "cut short" in batches[0]["dumps"][0]["problem"]
    assert batches[0]["operations"][-1]["seq"] == 19_999
    texts = [row["text"][:6] for batch in batches for row in batch["logs"]]
    assert texts == ["€" * 6, "\\udc80"]


def test_batches_wait_in_order_for_their_topics(kafka, topics, caplog, capfd, monkeypatch):
    monkeypatch.setattr(courier, "_RETRY_AFTER_S", 0.2)
    caplog.set_level(logging.INFO)
    publisher = Publisher(kafka, cluster="c", node="n", boot_id="b")
    texts = [f"{index:02000}" for index in range(2000)]
    publisher.send([], 1)
    publisher.send(iter([[lines(texts)]]), 2, final=True)
    wait_until(lambda: publisher.flush(0.5) or "has no topic" in caplog.text)
    assert not publisher.flush(2)
    assert kafka.topic("schemas") not in topics.admin.list_topics(timeout=30).topics
    topics.create()
    assert publisher.flush(60)

    wait_until(lambda: any(pick(topics.batches(), "final")) and topics.messages("schemas"))
    batches = topics.batches()
    assert pick(batches, "seq") == list(range(len(batches)))
    assert pick(batches, "final") == [False] * (len(batches) - 1) + [True]
    assert batches[0]["logs"] == []
    assert pick(topics.rows(), "text") == texts
    assert {each.key() for each in topics.messages("telemetry")} == {b"node/c/n"}
    announcement = topics.messages("schemas")[0]
    assert (announcement.key(), announcement.value()) == CODEC.announcement()
    assert caplog.text.count("has no topic") == caplog.text.count("takes batches again") == 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_without_a_broker_it_waits_with_bounded_memory_until_a_signal(tmp_path, stop):
    script = f"""
import itertools
from gpusleuth.shippers.publisher import KafkaSettings, Publisher
from gpusleuth.schemas.batch import Block
def endless():
    for megabytes in itertools.count():
        print(megabytes)
        yield [Block("logs", {{"text": ["x" * 10_000] * 100}}, {{"channel": "job"}})]
kafka = KafkaSettings(brokers="127.0.0.1:{free_ports()[0]}")
try:
    Publisher(kafka, cluster="c", node="n").send(endless(), 0)
except KeyboardInterrupt:
    pass
"""
    process = Process([sys.executable, "-c", script], tmp_path)
    try:
        process.wait_for_output("cannot reach Kafka")
        assert process.stop(stop) in (0, -signal.SIGTERM)
    finally:
        process.kill()
    assert int(process.stdout.split()[-1]) < 15
    [line] = process.stderr.splitlines()
    assert "Connection refused" in line
