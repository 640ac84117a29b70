"""The real outbox and spool, with a list in place of Kafka."""

import errno
import random
import shutil

import pytest

from gpusleuth.schemas.batch import Block
from gpusleuth.schemas.codec import own_codec
from gpusleuth.shippers.outbox import Outbox
from gpusleuth.shippers.spool import segment
from gpusleuth.shippers.spool.queue import Spool
from tests.live.helpers import pick

XID = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."
TRACEBACK = ["Traceback (most recent call last):", '  File "a.py", line 1', "KeyError: 'x'"]


class Node:
    def __init__(self, folder):
        self.folder = folder
        self.problem = "down"
        self.parcels = []
        self.on_refusal = lambda: None

    def start(self, max_bytes=1 << 20):
        self.spool = Spool(self.folder, max_bytes)
        self.outbox = Outbox(self, self.spool, 10, cluster="c", node="n")
        return self

    def deliver(self, parcel, wait_s):
        if self.problem:
            self.on_refusal()
            return False
        self.parcels.append(parcel)
        return True

    def tick(self, *blocks):
        self.outbox.send([[block] for block in blocks], 1)
        self.outbox.flush()

    def recover(self):
        self.problem = None
        while self.spool:
            self.tick()
        self.tick()

    def batches(self):
        return [own_codec("NodeBatch").decode(parcel.value) for parcel in self.parcels]

    def rows(self, signal="logs"):
        return [row for batch in self.batches() for row in batch[signal]]

    def metric(self, name, **labels):
        metrics = self.outbox.vitals().metrics
        return next(each.value for each in metrics if (each.name, each.labels) == (name, labels))


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(segment.os, "fsync", lambda _: None)
    return Node(tmp_path / "spool")


def lines(*texts, channel="job"):
    return Block("logs", {"text": texts}, {"channel": channel})


def noise(seed, prefix="step"):
    bits = random.Random(seed).getrandbits
    return lines(*(f"{prefix} {bits(512)}" for _ in range(50)))


def test_without_an_outage_the_disk_is_not_touched(node):
    node.start().problem = None
    node.tick(lines("a"))
    assert pick(node.rows(), "text") == ["a"]
    assert not node.folder.exists()
    assert node.outbox.vitals().unready is None


def test_an_outage_over_two_restarts_is_sent_in_order(node):
    for run in range(3):
        node.start(max_bytes=1 << 18)
        for tick in range(4):
            node.tick(noise(tick), lines(f"{run}.{tick}"))
    assert node.outbox.vitals().unready == "down"
    assert node.metric("ship_spool_bytes") > 0
    node.recover()
    order = pick(node.batches(), "epoch", "seq")
    assert order == sorted(set(order))
    marks = [text for text in pick(node.rows(), "text") if len(text) == 3]
    assert marks == [f"{run}.{tick}" for run in range(3) for tick in range(4)]
    assert [path.suffix for path in node.folder.iterdir()] == [".avsc"]
    assert node.metric("ship_spool_bytes") == 0


def test_samples_and_chatter_go_before_errors_and_all_loss_is_counted(node):
    node.start(max_bytes=1 << 18)
    samples = Block("gpu_samples", {"gpu_index": range(8)})
    dump = [
        Block("dumps", {"rank": [0]}, {"source_id": 7}),
        Block("operations", {"seq": [1]}, {"source_id": 7, "group": "0", "name": "x"}),
    ]
    for tick in range(200):
        node.tick(noise(tick), samples, *[lines(*TRACEBACK), *dump] * (tick % 50 == 3))
        assert node.spool.disk_bytes <= 1 << 18
    assert sum(path.stat().st_size for path in node.folder.glob("*.v1")) <= 1 << 18
    node.recover()
    texts = pick(node.rows(), "text")
    assert [text for text in texts if not text.startswith("step")] == TRACEBACK * 4
    assert len(node.rows("dumps")) == len(node.rows("operations")) == 4
    assert texts[-50:] == list(noise(199).columns["text"])
    lost = 200 * 58 + 12 - len(texts) - len(node.rows("gpu_samples"))
    assert node.metric("ship_dropped_rows_total", reason="shed_bulk") == lost > 0
    assert pick(node.rows("source_statuses"), "source", "dropped")[-1] == ("spool", lost)


def test_the_count_of_losses_outlives_a_crash_until_kafka_has_it(node):
    for _ in range(2):
        node.start(max_bytes=1 << 17)
        for tick in range(100):
            node.tick(noise(tick))
    node.start(max_bytes=1 << 17).recover()
    source, dropped = pick(node.rows("source_statuses"), "source", "dropped")[-1]
    assert (source, dropped) == ("spool", 10_000 - len(node.rows()))
    assert node.start().metric("ship_dropped_rows_total", reason="shed_bulk") == 0


def test_a_flood_of_errors_does_not_push_out_the_kernels(node):
    node.start(max_bytes=1 << 17)
    for tick in range(200):
        node.tick(noise(tick, "error"), *[lines(XID, channel="kernel")] * (tick == 2))
    node.recover()
    assert XID in pick(node.rows(), "text")
    assert node.metric("ship_dropped_rows_total", reason="shed_errors") == 10_001 - len(node.rows())


@pytest.mark.parametrize("seed", range(30))
def test_damage_costs_only_the_batch_that_it_hits_and_not_its_errors(node, seed):
    node.start()
    for tick in range(5):
        node.tick(lines(f"step {tick}", f"error {tick}"))
    path, chance = max(node.folder.glob("*.all.v1")), random.Random(seed)
    content = bytearray(path.read_bytes())
    if seed % 3:
        content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
    else:
        del content[-chance.randrange(1, 60) :]
    path.write_bytes(content)
    node.start().recover()
    texts = pick(node.rows(), "text")
    assert [text for text in texts if "error" in text] == [f"error {tick}" for tick in range(5)]
    assert len(texts) == 9
    assert pick(node.rows("source_statuses"), "source", "dropped") == [("spool files", 1)]


def test_on_a_full_disk_the_tick_waits_and_nothing_is_lost(node, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def on_refusal():
        seen.append(node.outbox.vitals().unready)
        node.problem = "down" if len(seen) < 4 else None

    seen = []
    node.start().tick(lines("a")), node.tick(lines("b"))
    monkeypatch.setattr(segment.os, "fsync", no_space)
    node.on_refusal = on_refusal
    node.tick(lines("c"))
    assert pick(node.rows(), "text") == ["a", "b", "c"]
    assert "No space left" in seen[-1]
    assert not list(node.folder.glob("*.v1"))


def test_a_spool_that_was_deleted_is_begun_again(node):
    node.start().tick(lines("a")), node.tick(lines("b"))
    shutil.rmtree(node.folder)
    node.tick(lines("c"))
    node.recover()
    assert pick(node.rows(), "text") == ["a", "c"]
    assert node.metric("ship_spool_damaged_total") == 1


def test_batches_keep_the_schema_that_wrote_them(node):
    node.start().tick(lines("a"))
    next(node.folder.glob("*.avsc")).write_text('"older"')
    node.start().recover()
    assert node.parcels[0].announcement[1] == b'"older"'


def test_files_of_another_version_are_left_alone(node, caplog):
    node.start().tick(lines("a"))
    [path] = node.folder.glob("*.v1")
    newer = path.rename(path.with_suffix(".v2"))
    node.start().recover()
    assert (node.rows(), newer.exists()) == ([], True)
    assert "another gpusleuth" in caplog.text


@pytest.mark.parametrize("rank", [1 << 40, "x", 1.5, [1]])
def test_a_row_that_cannot_be_encoded_costs_only_itself(node, rank):
    node.start().problem = None
    odd = Block(
        "logs", {"text": ["a", "b", "c", None], "rank": [1, rank, 3, 4]}, {"channel": "job"}
    )
    node.tick(odd, Block("no_such_signal", {"x": [1]}), lines("d"))
    node.tick()
    assert pick(node.rows(), "text") == ["a", "c", "d"]
    assert pick(node.rows("source_statuses"), "source", "dropped") == [("encoding", 3)]
