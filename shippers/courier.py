"""Takes one message at a time to Kafka, so no failure can let a later one overtake it."""

import logging
import time
from collections import deque
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.security import NO_ANSWER, connection_problem
from gpusleuth.schemas.topics import KafkaSettings

log = logging.getLogger(__name__)

_COMPLAIN_AFTER_S = 3.0
_RETRY_AFTER_S = 2.0
# Python runs signal handlers only between calls into librdkafka.
_POLL_S = 0.1

_NO_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC)
_NO_ANSWER = (KafkaError._MSG_TIMED_OUT, KafkaError._TIMED_OUT, KafkaError._TRANSPORT)


class Parcel(NamedTuple):
    key: bytes
    value: bytes
    # The key and value that publish its schema, which go first.
    announcement: tuple[bytes, bytes]


class Courier:
    """Use it from one thread. `problem` says why Kafka takes nothing, once that is known."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self.problem: str | None = None
        self._kafka = kafka
        self._announced: tuple[bytes, bytes] | None = None
        self._in_flight: Parcel | None = None
        self._sent_at = self._retry_at = 0.0
        self._connection_error = NO_ANSWER
        self._complaints: set[str] = set()
        self._producer: Producer | None = self._connect()

    def deliver(self, parcel: Parcel, wait_s: float) -> bool:
        """Whether Kafka has acknowledged it. If not, it stays under way for the next call."""
        deadline = time.monotonic() + wait_s
        while not self._advance(parcel, max(0, min(_POLL_S, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                return False
        return True

    def _advance(self, parcel: Parcel, wait_s: float) -> bool:
        if time.monotonic() < self._retry_at:
            time.sleep(wait_s)
            return False
        if self._producer is None:
            try:
                self._producer = self._connect()
            except UserError as error:  # a secret's file is being replaced, perhaps
                self._complain("settings", str(error))
                self._retry_at = time.monotonic() + _RETRY_AFTER_S
                return False
        if self._in_flight is None:
            self._in_flight, self._sent_at = parcel, time.monotonic()
            self._produce(self._producer, parcel)
        self._producer.poll(wait_s)
        while self._errors:
            self._note_connection_error(self._errors.popleft())
        if not self._outcomes:
            if time.monotonic() - self._sent_at > _COMPLAIN_AFTER_S:
                self._complain_of_silence()
            return False
        sent, self._in_flight = self._in_flight, None
        if (failure := self._outcomes.popitem()[0]) is not None:
            self._failed(failure, self._topic_for(sent))
            return False
        if self._announced != sent.announcement:
            self._announced = sent.announcement
            return False
        self._recovered()
        return sent == parcel

    def _connect(self) -> Producer:
        # The callbacks are built-in methods. In a Python function a signal's handler could run,
        # and confluent-kafka would lose the exception that it raises.
        self._outcomes: dict[KafkaError | None, Message | None] = {}
        self._errors: deque[KafkaError] = deque()
        config = self._kafka.producer_config() | {
            "allow.auto.create.topics": False,
            "topic.metadata.propagation.max.ms": 500,
            "message.timeout.ms": 30_000,
            "reconnect.backoff.max.ms": 2000,
            "linger.ms": 0,
            "error_cb": self._errors.append,
            "log_level": 0,  # else a line for every attempt to connect
        }
        try:
            return Producer(config)
        except KafkaException as error:
            if tls := self._kafka.tls:
                tls.context("kafka.tls")  # its errors are clearer than librdkafka's
            raise UserError(f"cannot set up the Kafka client: {error.args[0].str()}") from error

    def _topic_for(self, parcel: Parcel) -> str:
        announced = self._announced == parcel.announcement
        return self._kafka.topic("telemetry" if announced else "schemas")

    def _produce(self, producer: Producer, parcel: Parcel) -> None:
        key, value = parcel[:2] if self._announced == parcel.announcement else parcel.announcement
        try:
            producer.produce(
                self._topic_for(parcel), value, key, on_delivery=self._outcomes.__setitem__
            )
        except KafkaException as error:
            self._outcomes[error.args[0]] = None

    def _recovered(self) -> None:
        self._connection_error, self.problem = NO_ANSWER, None
        if self._complaints:
            self._complaints.clear()
            log.info("Kafka at %s takes batches again", self._kafka.brokers)

    def _failed(self, error: KafkaError, topic: str) -> None:
        brokers = self._kafka.brokers
        if error.code() in _NO_TOPIC:
            self._complain(
                "no topic",
                f"Kafka at {brokers} has no topic {topic}, which `gpusleuth stream` creates",
            )
        elif error.code() in _NO_ANSWER:
            self._complain_of_silence()
        else:
            self._complain(error.name(), f"Kafka at {brokers} refuses {topic}: {error.str()}")
        # A new client forgets fatal errors and stale metadata, and reads the secrets again.
        # The topics may be new ones too.
        self._producer = self._announced = None
        self._retry_at = time.monotonic() + _RETRY_AFTER_S

    def _note_connection_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._connection_error, is_refusal = connection_problem(error.name(), error.str())
            if is_refusal:
                self._complain_of_silence(error.name())

    def _complain_of_silence(self, refusal: str | None = None) -> None:
        verb = "use" if refusal else "reach"
        problem = f"cannot {verb} Kafka at {self._kafka.brokers} ({self._connection_error})"
        self._complain(refusal or "no answer", problem)

    def _complain(self, kind: str, problem: str) -> None:
        if kind not in self._complaints and problem != self.problem:
            log.warning("%s; retrying", problem)
        self._complaints.add(kind)
        self.problem = problem
