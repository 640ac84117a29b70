"""The schemas topic: every writer's schema, under its fingerprint."""

import contextlib
import json
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec

from gpusleuth.schemas.codec import (
    DecodeError,
    confluent_framed,
    confluent_id,
    fingerprint_of,
    own_codec,
    single_object,
)
from gpusleuth.schemas.definitions import Schema
from gpusleuth.schemas.topics import RegistrySettings
from gpusleuth.stream_jobs.broker import Broker
from gpusleuth.stream_jobs.outage import Outage
from gpusleuth.stream_jobs.records import Outgoing, Partition
from gpusleuth.stream_jobs.schema_registry import (
    RegistryUnavailableError,
    name_of,
    registered_schema,
    schema_id,
)

ResultT = TypeVar("ResultT")


class SchemaDirectory:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._topic = broker.kafka.topic("schemas")
        self._schemas: dict[str, Schema] = {}
        self._registered: dict[int, str] = {}
        self._read_up_to: dict[Partition, int] = {}

    def publish(self, *names: str) -> None:
        self._broker.send(Outgoing(self._topic, *own_codec(name).announcement()) for name in names)

    def public_encoder(self, name: str, topic: str) -> Callable[[msgspec.Struct], bytes]:
        """For a topic that others read. Waits for the schema registry, if there is one."""
        codec, registry = own_codec(name), self._broker.kafka.schema_registry
        if registry is None:
            return codec.encode
        found = self._patiently(
            registry, partial(schema_id, registry, f"{topic}-value", codec.schema)
        )
        return lambda record: confluent_framed(codec.encode(record), found)

    def unframed(self, message: bytes) -> bytes:
        """What `public_encoder` wrote, in single-object encoding."""
        if (number := confluent_id(message)) is None:
            return message
        if (registry := self._broker.kafka.schema_registry) is None:
            raise DecodeError("it has Confluent's framing, and kafka.schema_registry is not set")
        if number not in self._registered:
            text = self._patiently(registry, partial(registered_schema, registry, number))
            if (fingerprint := self._file(text or "")) is None:
                raise DecodeError(f"the registry has no Avro schema with the id {number}")
            self._registered[number] = fingerprint
        return single_object(message, self._registered[number])

    def _patiently(self, registry: RegistrySettings, ask: Callable[[], ResultT]) -> ResultT:
        return Outage(name_of(registry), RegistryUnavailableError).outlast(ask, self._broker.permit)

    def _file(self, text: str | bytes) -> str | None:
        """Under its true fingerprint, so that a wrong key cannot stand in for a schema."""
        with contextlib.suppress(Exception):  # fastavro has no one error for a bad schema
            schema = json.loads(text)
            self._schemas[fingerprint := fingerprint_of(schema)] = schema
            return fingerprint
        return None

    def look_up(self, fingerprint: str) -> Schema | None:
        if fingerprint not in self._schemas:
            for partition in self._broker.partitions(self._topic):
                self._catch_up(partition)
        return self._schemas.get(fingerprint)

    def _catch_up(self, partition: Partition) -> None:
        held = self._broker.span(partition)
        unread = range(max(held.start, self._read_up_to.get(partition, 0)), held.stop)
        for records in self._broker.read(partition, unread):
            for record in records:
                self._file(record.value)
        self._read_up_to[partition] = held.stop
