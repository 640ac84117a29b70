"""A real `gpusleuth stream` on real Kafka, fed by the simulator, and what it costs."""

import os
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks.fleet import Fleet, messages
from benchmarks.fleet.machines import START_MS
from gpusleuth.schemas.codec import own_codec
from gpusleuth.schemas.definitions import signals
from gpusleuth.schemas.topics import KafkaSettings
from gpusleuth.sql.reader import open_reader
from gpusleuth.sql.settings import StoreSettings
from tests.services.clickhouse import LocalClickHouse
from tests.services.kafka import local_kafka
from tests.services.processes import GPUSLEUTH, Process, wait_until
from tests.stream.support import metrics

PARTITIONS = 6
QUIET = {"log_level": 0}
_MOST_BYTES_A_PARTITION = 256 << 20
Message = tuple[bytes, bytes, int]


def simulate(fleet: Fleet, seconds: int) -> tuple[list[Message], int]:
    """With the number of events that they hold."""
    sent, events = [], 0
    for telemetry in fleet.telemetry(seconds):
        sent += messages(telemetry)
        events += sum(map(len, telemetry.frames.values()))
    return sent, events


@contextmanager
def broker_in(folder: Path) -> Iterator[str]:
    if address := os.environ.get("GPUSLEUTH_TEST_KAFKA"):
        yield address
    else:
        with local_kafka(folder) as address:
            yield address


def create_topic(brokers: str, name: str) -> None:
    """It keeps its writer's times, so that hours of a simulated fleet can be sent in minutes."""
    config = {"message.timestamp.type": "CreateTime", "retention.ms": "-1"}
    config["message.timestamp.after.max.ms"] = str(1 << 50)
    # A soak sends tens of gigabytes.
    config |= {"retention.bytes": str(_MOST_BYTES_A_PARTITION), "segment.bytes": str(64 << 20)}
    admin = AdminClient({"bootstrap.servers": brokers} | QUIET)
    admin.create_topics([NewTopic(name, PARTITIONS, 1, config=config)])[name].result()


def send(producer: Producer, topic: str, messages: Iterable[Message]) -> None:
    for key, value, time_ms in messages:
        while len(producer) > 5000:
            producer.poll(0.01)
        producer.produce(topic, value, key, timestamp=time_ms)
    producer.flush()


def _cpu_s(pid: int) -> float:
    stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK")


class Worker:
    """Held to one core. ClickHouse is chDB: inside it, or `apart` in a process that speaks HTTP.

    `for_hours` spares the other processes what would cost more than the worker does: batches are
    compressed together, and the server discards the events that it is sent.
    """

    def __init__(self, brokers: str, folder: Path, *, apart: bool, for_hours: bool = False) -> None:
        self.kafka = KafkaSettings(brokers=brokers, topic_prefix=f"bench-{uuid.uuid4().hex[:8]}")
        self.topic, self._folder = self.kafka.topic("telemetry"), folder / self.kafka.topic_prefix
        self._folder.mkdir()
        discarded = [f"{signal}_raw" for signal in signals()] if for_hours else []
        self._server = LocalClickHouse(self._folder, discarded_tables=discarded) if apart else None
        # A shipper's messages are compressed one by one.
        self._batching = {"batch.num.messages": 8 if for_hours else 1}
        self._cleanup = ExitStack()
        topics = map(self.kafka.topic, ("telemetry", "findings"))
        self._partitions = [TopicPartition(topic, n) for topic in topics for n in range(PARTITIONS)]

    def __enter__(self) -> Self:
        kafka, cleanup = self.kafka, self._cleanup
        create_topic(kafka.brokers, self.topic)
        self._producer = Producer(kafka.producer_config() | QUIET | self._batching)
        self._offsets = Consumer(
            kafka.client_config() | QUIET | {"group.id": kafka.topic("stream")}
        )
        cleanup.callback(self._offsets.close)
        server = self._server and cleanup.enter_context(self._server)
        self._store = server.url if server else str(self._folder / "store")
        pinned = ["taskset", "-c", max(os.sched_getaffinity(0))]
        command = [
            *pinned,
            *GPUSLEUTH,
            "stream",
            "--brokers",
            kafka.brokers,
            "--store",
            self._store,
        ]
        env = {"GPUSLEUTH_KAFKA__TOPIC_PREFIX": kafka.topic_prefix, "GPUSLEUTH_STREAM__LISTEN": "0"}
        self._start = partial(Process, command, self._folder, env)
        self.process = self._start()
        cleanup.callback(lambda: self.process.stop())
        self.process.wait_for_output("worker ready", 180)
        self._done_before = 0
        key, schema = own_codec("NodeBatch").announcement()
        self._producer.produce(kafka.topic("schemas"), schema, key)
        # The fleet must not lie in the past of the ticks that the worker sends itself when idle.
        self._shift_ms = time.time_ns() // 1_000_000 - START_MS
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._cleanup.close()
        if failure:
            print(self.process.output[-3000:], file=sys.stderr)

    def send(self, messages: Iterable[Message]) -> None:
        shifted = ((key, value, time_ms + self._shift_ms) for key, value, time_ms in messages)
        send(self._producer, self.topic, shifted)

    def lag(self) -> int:
        """Messages of both topics that the worker has yet to process."""
        assert self.process.running, self.process.output
        done = metrics(self.process)["messages_total"][0]
        ends = (self._offsets.get_watermark_offsets(each, 30)[1] for each in self._partitions)
        return round(sum(ends) - self._done_before - done)

    def lost(self) -> int:
        """Messages that expired unread, or were set aside."""
        counters = metrics(self.process)
        return round(counters["dropped_messages_total"][0] + counters["dead_letters_total"][0])

    def restart_behind(self, messages: Iterable[Message]) -> None:
        """Sends them while no worker runs, so that sending takes nothing from its core."""
        self.process.stop()
        self._done_before = sum(
            each.offset for each in self._offsets.committed(self._partitions) if each.offset > 0
        )
        self.send(messages)
        self.process = self._start()
        self.process.wait_for_output("worker ready", 180)

    def catch_up(self) -> None:
        wait_until(lambda: time.sleep(0.2) or self.lag() <= 0, 900)

    def share_core_with_server(self) -> None:
        """Then they take turns, and neither slows the other through a shared physical core."""
        assert self._server
        for thread in Path(f"/proc/{self._server.pid}/task").iterdir():
            os.sched_setaffinity(int(thread.name), os.sched_getaffinity(self.process.pid))

    def cpu_s(self) -> float:
        return _cpu_s(self.process.pid)

    def server_cpu_s(self) -> float:
        return _cpu_s(self._server.pid) if self._server else 0

    def megabytes(self, field: str = "VmRSS") -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) // 1024

    def query(self, sql: str) -> list[dict[str, Any]]:
        return open_reader(StoreSettings(location=self._store)).query(sql)
