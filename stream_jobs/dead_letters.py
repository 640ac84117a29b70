"""Reads the dead-letter topic, and sends its messages through again."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from hashlib import sha256
from typing import NamedTuple, Self

from gpusleuth.schemas.codec import Codec, DecodeError
from gpusleuth.schemas.topics import KafkaSettings
from gpusleuth.schemas.verdict import Verdict
from gpusleuth.sql.errors import BadDataError
from gpusleuth.sql.settings import StoreSettings
from gpusleuth.sql.store import Store, open_store
from gpusleuth.stream_jobs.broker import impatient_broker
from gpusleuth.stream_jobs.records import REDRIVEN, Outgoing, Partition, Record
from gpusleuth.stream_jobs.schema_directory import SchemaDirectory

_QUEUED_BYTES = 8 << 20


class DeadLetter(NamedTuple):
    record: Record  # as the dead-letter topic holds it
    reason: str
    origin: Partition
    offset: int  # in its origin; -1 for a verdict
    size: int

    @classmethod
    def of(cls, record: Record) -> Self:
        headers = {name: value.decode(errors="replace") for name, value in record.headers if value}

        def number(name: str) -> int:
            text = headers.get(name, "")
            return int(text) if text.isdecimal() and len(text) < 20 else -1

        origin = Partition(headers.get("topic", ""), number("partition"))
        return cls(record, headers.get("reason", ""), origin, number("offset"), number("size"))


class DeadLetters:
    """A context manager."""

    def __init__(self, kafka: KafkaSettings, store: StoreSettings) -> None:
        self._kafka, self._store_settings = kafka, store
        self._broker = impatient_broker(kafka)
        self._verdicts = Codec("Verdict", SchemaDirectory(self._broker).look_up)
        self._resources = ExitStack()
        self._store: Store | None = None
        self._partitions: dict[str, list[Partition]] = {}
        self._queue: list[Outgoing] = []
        self._queued_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._resources:
            if not failure:
                self._flush()

    def read(self, start: int = 0) -> Iterator[DeadLetter]:
        """Those that are there now, oldest first. One that failed again comes once."""
        topic = self._broker.require_topic("dlq", created_by="stream")
        seen = set()
        spans = {each: self._broker.span(each) for each in self._broker.partitions(topic)}
        for partition, held in spans.items():
            for records in self._broker.read(partition, range(max(start, held.start), held.stop)):
                for letter in map(DeadLetter.of, records):
                    key, value = letter.record.key or b"", letter.record.value
                    identity = letter.origin, key.removeprefix(REDRIVEN), sha256(value).digest()
                    if identity not in seen:
                        seen.add(identity)
                        yield letter

    def redrive(self, letter: DeadLetter) -> str | None:
        """Returns why that cannot be done, if so."""
        (topic, number), key, value = letter.origin, letter.record.key, letter.record.value
        if topic not in map(self._kafka.topic, ("telemetry", "findings", "verdicts")):
            return "no worker of this topic prefix wrote it"
        if letter.size != len(value):
            return "it was too large to keep whole"
        if topic == self._kafka.topic("verdicts"):
            return self._store_verdict(value)
        if topic not in self._partitions:
            self._partitions[topic] = self._broker.partitions(topic)
        if letter.origin not in self._partitions[topic]:
            return f"there is no partition {letter.origin}"
        # To its own partition, which has the state that it belongs with.
        marked = REDRIVEN + (key or b"").removeprefix(REDRIVEN)
        self._queue.append(Outgoing(topic, marked, value, number))
        self._queued_bytes += len(value)
        if self._queued_bytes > _QUEUED_BYTES:
            self._flush()
        return None

    def _store_verdict(self, value: bytes) -> str | None:
        """It is on the verdict topic already."""
        if self._store is None:
            self._store = self._resources.enter_context(closing(open_store(self._store_settings)))
        try:
            self._store.insert_verdicts([self._verdicts.decode_as(value, Verdict)])
        except (DecodeError, BadDataError) as error:
            return str(error)
        return None

    def _flush(self) -> None:
        self._broker.send(self._queue)
        self._queue, self._queued_bytes = [], 0
