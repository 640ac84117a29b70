"""All that the worker does with Kafka outside its consumer group. Calls outlast an outage."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar, cast

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.security import NO_ANSWER, connection_problem
from gpusleuth.schemas.topics import KafkaSettings
from gpusleuth.stream_jobs.outage import Outage, Permit
from gpusleuth.stream_jobs.records import Outgoing, Partition, Record

ResultT = TypeVar("ResultT")

REQUEST_SECONDS = 3.0
_DENIED = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.CLUSTER_AUTHORIZATION_FAILED)
_WAIT_SECONDS = 0.1
_NEW_TOPIC_SECONDS = 10
_UNKNOWN_TOPIC_RETRIES = 10
_READ_RECORDS = 1000
_READ_BYTES = 16 << 20
# What is fetched beyond the end of a read is unpacked, and then thrown away.
_READ_AHEAD_KB = 4096


class BrokerUnavailableError(Exception):
    pass


class Broker:
    """Use it from one thread."""

    def __init__(self, kafka: KafkaSettings, permit: Permit) -> None:
        self.kafka = kafka
        self.permit = permit
        self.outage = Outage(f"Kafka at {kafka.brokers}", BrokerUnavailableError)
        self._connection_error: str | None = None
        self._was_admitted = False
        self._turned_away: str | None = None
        if kafka.tls:
            kafka.tls.context("kafka.tls")  # its errors are clearer than librdkafka's
        self._common: dict[str, Any] = {
            "log_level": 0,  # else a line for every attempt to connect
            "error_cb": self._note_error,
            "allow.auto.create.topics": False,
            "reconnect.backoff.max.ms": 2000,
        }
        # With no time-out, a message cannot fail while a later one arrives.
        self._producer = Producer(
            kafka.producer_config() | self._common | {"message.timeout.ms": 0}
        )
        self._reader = Consumer(
            kafka.client_config()
            | self._common
            | {
                "group.id": kafka.topic("stream"),  # required, but never joined
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "auto.offset.reset": "earliest",
                "isolation.level": "read_uncommitted",  # as Faust reads
                "fetch.wait.max.ms": 10,
                "fetch.queue.backoff.ms": 10,
                "queued.max.messages.kbytes": _READ_AHEAD_KB,
            }
        )

    def admin(self, *, auto_create: bool) -> AdminClient:
        creation = {"allow.auto.create.topics": auto_create}
        return AdminClient(self.kafka.client_config() | self._common | creation)

    def patiently(self, request: Callable[[], ResultT], topic: str | None = None) -> ResultT:
        def attempt() -> ResultT:
            try:
                result = request()
            except KafkaException as error:
                if error.args[0].code() in _DENIED:
                    raise self._refusal(topic or "a request", error.args[0]) from error
                raise BrokerUnavailableError(self._problem(error.args[0].str())) from error
            self._producer.poll(0)
            self._connection_error, self._was_admitted = None, True
            return result

        return self.outage.outlast(attempt, self.permit)

    def partitions(self, topic: str) -> list[Partition]:
        """Asks the broker each time."""
        denials = itertools.count(1)

        def request() -> list[Partition]:
            found = self._producer.list_topics(topic, REQUEST_SECONDS).topics[topic]
            if found.error:
                unknown = found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART
                if unknown and next(denials) > _UNKNOWN_TOPIC_RETRIES:
                    raise UserError(f"the topic {topic} is gone; a restart creates it again")
                reason = f"{topic}: {found.error.str()}"
                raise KafkaException(KafkaError(found.error.code(), reason))
            return [Partition(topic, number) for number in sorted(found.partitions)]

        return self.patiently(request, topic)

    def require_topic(self, name: str, created_by: str) -> str:
        """Returns its full name."""
        topic, admin = self.kafka.topic(name), self.admin(auto_create=False)
        if topic not in self.patiently(lambda: admin.list_topics(timeout=REQUEST_SECONDS)).topics:
            raise UserError(f"there is no topic {topic} yet: `gpusleuth {created_by}` creates it")
        return topic

    def await_topic(self, topic: str) -> None:
        """A new topic takes a moment to reach every broker, which is no outage."""
        deadline = time.monotonic() + _NEW_TOPIC_SECONDS
        while time.monotonic() < deadline:
            self.permit()
            with contextlib.suppress(KafkaException):
                if numbers := self._reader.list_topics(topic, 1).topics[topic].partitions:
                    for number in numbers:
                        self._reader.get_watermark_offsets(TopicPartition(topic, number), 1)
                    return
            time.sleep(_WAIT_SECONDS)

    def span(self, partition: Partition) -> range:
        """The offsets that the log holds."""

        def request() -> range:
            found = self._reader.get_watermark_offsets(TopicPartition(*partition), REQUEST_SECONDS)
            return range(*found)

        return self.patiently(request, partition.topic)

    def read(self, partition: Partition, offsets: range) -> Iterator[list[Record]]:
        """Those of `offsets` that the log still holds, a bounded number at a time."""
        while offsets:
            records = self.patiently(partial(self._fetch, partition, offsets), partition.topic)
            if not records:
                return
            yield records
            offsets = range(records[-1].offset + 1, offsets.stop)

    def _fetch(self, partition: Partition, offsets: range) -> list[Record]:
        records: list[Record] = []
        size = 0
        self._reader.assign([TopicPartition(*partition, offsets.start)])
        try:
            while len(records) < _READ_RECORDS and size < _READ_BYTES:
                message = self._reader.poll(REQUEST_SECONDS)
                if message is None:
                    raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
                if error := message.error():
                    if error.code() == KafkaError._PARTITION_EOF:
                        break
                    raise KafkaException(error)
                offset, value = message.offset() or 0, message.value() or b""
                if offset >= offsets.stop:
                    break
                time_ms, headers = message.timestamp()[1], cast(Any, message.headers()) or ()
                records.append(Record(partition, offset, time_ms, message.key(), value, headers))
                size += len(value)
        finally:
            self._reader.unassign()
        return records

    def send(self, messages: Iterable[Outgoing]) -> None:
        """Returns once Kafka has acknowledged them all."""
        refusals: list[UserError] = []

        def delivered(error: KafkaError | None, message: Message) -> None:
            if error:
                refusals.append(self._refusal(str(message.topic()), error))

        self.permit()
        try:
            for message in messages:
                try:
                    self._produce(message, delivered)
                except BufferError:
                    self._flush()
                    self._produce(message, delivered)
            self._flush()
        except BaseException:
            self._producer.purge(in_flight=False, blocking=False)
            raise
        if refusals:
            raise refusals[0]

    def _produce(self, message: Outgoing, delivered: Callable[..., None]) -> None:
        try:
            self._producer.produce(
                message.topic,
                message.value,
                message.key,
                partition=-1 if message.partition is None else message.partition,
                headers=list((message.headers or {}).items()),
                on_delivery=delivered,
            )
        except KafkaException as error:
            raise self._refusal(message.topic, error.args[0]) from error

    def _flush(self) -> None:
        waited_since = time.monotonic()
        while self._producer.flush(_WAIT_SECONDS):
            self.permit()
            if time.monotonic() - waited_since > REQUEST_SECONDS:
                self.outage.begin(self._problem("writes are not acknowledged"))
        self.outage.end()

    def _note_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            why, is_refusal = connection_problem(error.name(), error.str())
            self._connection_error = why
            self._turned_away = why if is_refusal else self._turned_away

    def _problem(self, fallback: str) -> str:
        self._producer.poll(0)
        # Later on, a refusal may be a restarting broker's, and is waited out.
        if self._turned_away and not self._was_admitted:
            raise UserError(f"cannot use Kafka at {self.kafka.brokers}: {self._turned_away}")
        why = self._connection_error or (fallback if self._was_admitted else NO_ANSWER)
        return f"cannot reach Kafka at {self.kafka.brokers} ({why})"

    def _refusal(self, what: str, error: KafkaError) -> UserError:
        return UserError(f"Kafka at {self.kafka.brokers} refuses {what}: {error.str()}")


def impatient_broker(kafka: KafkaSettings) -> Broker:
    """For a command that a person waits for: it gives up at the first outage."""

    def refuse_to_wait() -> None:
        if problem := broker.outage.problem:
            raise UserError(problem)

    broker = Broker(kafka, refuse_to_wait)
    return broker
