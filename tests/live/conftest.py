import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from gpusleuth.schemas.batch import BatchHeader
from gpusleuth.schemas.codec import own_codec
from gpusleuth.shippers.live import loop, patterns
from gpusleuth.shippers.live.sources import build_sources
from gpusleuth.shippers.live.state import StateFile
from gpusleuth.shippers.packing import message, pack
from gpusleuth.shippers.settings import ShipSettings


class Crash(Exception):
    pass


class Ship:
    """The real loop, sources, state file and encoding, with a list in place of Kafka."""

    def __init__(self, state_dir):
        self._state_dir = state_dir
        self._state = None
        self._crashing = False
        self.batches = []

    def start(self, sources=(), tick_s=120, **settings):
        """Starts again as after kill -9: nothing more is saved. Keeps the settings if none."""
        self.kill()
        if settings or sources:
            off = ("kernel_log", "journal", "ranks", "probes", "gpus", "host", "annotations")
            self._settings = ShipSettings(**{"node": "n1"} | dict.fromkeys(off, False) | settings)
        self._state = StateFile(self._state_dir)
        self.sources = [*sources, *build_sources(self._settings, self._state)]
        self._shipper = loop.Shipper(self.sources, self._state, self, tick_s)
        return self

    def kill(self):
        if self._state:
            self._state.close()
            self._state = None
            for source in self.sources:
                source.close()
                for file in getattr(source, "_files", ()):
                    file.close()

    def restart(self):
        """After one more tick, which saves what was acknowledged."""
        self.tick()
        self.kill()
        return self

    def send(self, chunks, watermark_ms, *, final):
        header = BatchHeader(cluster="c", node="n1", epoch=1, seq=0, watermark_ms=watermark_ms)
        for parts, _ in pack(chunks):
            self.batches.append(own_codec("NodeBatch").decode(message(header, parts)))

    def flush(self):
        if self._crashing:
            raise Crash

    def tick(self, signal="logs"):
        first = len(self.batches)
        self._shipper.tick()
        return self.rows(signal, first)

    def tick_and_crash(self, signal="logs"):
        """Kafka gets the batch, but the shipper dies before it hears so."""
        first, self._crashing = len(self.batches), True
        with pytest.raises(Crash):
            self._shipper.tick()
        self._crashing = False
        self.kill()
        return self.rows(signal, first)

    def rows(self, signal="logs", first=0):
        return [row for batch in self.batches[first:] for row in batch[signal]]

    def troubles(self):
        return [row for row in self.rows("source_statuses") if row["state"] != "ok"]


@pytest.fixture
def ship(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(patterns, "_MAX_SEARCH_PAUSE_S", 0)
    shipper = Ship(tmp_path_factory.mktemp("ship"))
    yield shipper
    shipper.kill()


class Topics:
    def __init__(self, kafka):
        self._kafka = kafka
        self.admin = AdminClient(kafka.client_config())
        self._consumer = Consumer(kafka.client_config() | {"group.id": kafka.topic_prefix})
        self._messages = []

    def create(self):
        names = [self._kafka.topic("schemas"), self._kafka.topic("telemetry")]
        for creation in self.admin.create_topics([NewTopic(name, 1) for name in names]).values():
            creation.result()
        self._consumer.assign([TopicPartition(name, 0, 0) for name in names])

    def messages(self, topic):
        self._messages += [each for each in self._consumer.consume(1000, 0.1) if not each.error()]
        return [each for each in self._messages if each.topic() == self._kafka.topic(topic)]

    def batches(self):
        return [own_codec("NodeBatch").decode(each.value()) for each in self.messages("telemetry")]

    def rows(self, signal="logs"):
        return [row for batch in self.batches() for row in batch[signal]]

    def close(self):
        self._consumer.close()


@pytest.fixture
def topics(kafka):
    topics = Topics(kafka)
    yield topics
    topics.close()
