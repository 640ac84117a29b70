"""The verdict topic, for the one process of a cluster whose turn it is."""

import contextlib
import time
from collections.abc import Iterator

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from gpusleuth.schemas.codec import Codec, DecodeError
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.verdict import Verdict
from gpusleuth.stream_jobs.broker import REQUEST_SECONDS, Broker
from gpusleuth.stream_jobs.records import Partition
from gpusleuth.stream_jobs.schema_directory import SchemaDirectory

_LOOK_FOR_PARTITIONS_S = 60


class Feed:
    """The consumer group elects: whoever is given the first partition of `actions` reads all.

    So one process counts every drain, however many partitions the verdict topic has.
    """

    def __init__(self, broker: Broker, cluster: str, session_s: float) -> None:
        kafka = broker.kafka
        self._broker, self._topic = broker, kafka.topic("verdicts")
        self._schemas = SchemaDirectory(broker)
        self._codec = Codec("Verdict", self._schemas.look_up)
        self._group = kafka.topic(f"act.{cluster}")
        self._consumer = Consumer(
            kafka.client_config()
            | {
                "group.id": self._group,
                "log_level": 0,
                "enable.auto.commit": False,
                "session.timeout.ms": round(1000 * session_s),
                "heartbeat.interval.ms": 1000,
                "max.poll.interval.ms": max(300_000, round(1000 * session_s)),
            }
        )
        # Counts each time that this process takes over. None while it stands by.
        self.term: int | None = None
        self._terms = 0
        self._offsets: dict[Partition, int] = {}
        self._committed: dict[Partition, int] = {}
        self._listed_at = 0.0
        self._consumer.subscribe(
            [kafka.topic("actions")], self._on_assign, self._on_revoke, self._on_revoke
        )

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign(partitions)
        consumer.pause(partitions)
        if any(each.partition == 0 for each in partitions):
            self.term = self._terms = self._terms + 1

    def _on_revoke(self, *_: object) -> None:
        self.term, self._offsets, self._committed = None, {}, {}

    def wait(self, seconds: float) -> None:
        """Also learns whose turn it is."""
        message = self._consumer.poll(seconds)
        if (error := message and message.error()) and error.code() in (
            KafkaError.GROUP_AUTHORIZATION_FAILED,
            KafkaError.INVALID_SESSION_TIMEOUT,
        ):
            raise UserError(f"Kafka refuses the consumer group {self._group}: {error.str()}")

    def read(self) -> Iterator[Verdict | DecodeError]:
        """Up to the end, so that nothing is done for a verdict that has since been revised."""
        if not self._offsets or time.monotonic() - self._listed_at > _LOOK_FOR_PARTITIONS_S:
            self._find_partitions()
        for partition, offset in self._offsets.items():
            held = self._broker.span(partition)
            start = offset if offset in range(held.start, held.stop + 1) else held.start
            for records in self._broker.read(partition, range(start, held.stop)):
                for record in records:
                    try:
                        yield self._codec.decode_as(self._schemas.unframed(record.value), Verdict)
                    except DecodeError as error:
                        yield DecodeError(f"offset {record.offset} of {partition}: {error}")
            self._offsets[partition] = held.stop

    def _find_partitions(self) -> None:
        new = [p for p in self._broker.partitions(self._topic) if p not in self._offsets]
        self._listed_at = time.monotonic()
        if new:
            asked = [TopicPartition(*partition) for partition in new]
            found = self._broker.patiently(lambda: self._consumer.committed(asked, REQUEST_SECONDS))
            self._offsets |= {Partition(each.topic, each.partition): each.offset for each in found}

    def commit(self) -> None:
        """May fail silently: a verdict that is read again changes nothing."""
        if self._offsets != self._committed:
            self._committed = dict(self._offsets)
            offsets = [TopicPartition(*each, offset) for each, offset in self._offsets.items()]
            with contextlib.suppress(KafkaException):
                self._consumer.commit(offsets=offsets, asynchronous=True)

    def close(self) -> None:
        self._consumer.close()
