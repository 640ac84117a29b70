"""Keeps a Memory in the compacted topic `actions`, as `CLUSTER/KIND/KEY` and a versioned JSON."""

from typing import get_args

import msgspec

from gpusleuth.act.memory import Memory
from gpusleuth.act.records import Record
from gpusleuth.schemas.errors import UserError
from gpusleuth.stream_jobs.broker import Broker
from gpusleuth.stream_jobs.records import Outgoing, Partition

FORMAT_VERSION = 1
_KINDS = {kind.__struct_config__.tag: kind for kind in get_args(Record)}


class _Envelope(msgspec.Struct):
    format: int
    record: msgspec.Raw


def _encoded(record: Record) -> bytes:
    return msgspec.json.encode({"format": FORMAT_VERSION, "record": record})


class Journal:
    def __init__(self, broker: Broker, cluster: str, memory: Memory) -> None:
        self._broker, self._memory = broker, memory
        self._home = Partition(broker.kafka.topic("actions"), 0)
        self._prefix = f"{cluster}/"
        self._read_up_to = 0

    def load(self) -> None:
        """All that has been written since the last call, as by a person's command."""
        held = self._broker.span(self._home)
        unread = range(max(held.start, self._read_up_to), held.stop)
        for messages in self._broker.read(self._home, unread):
            for message in messages:
                self._restore((message.key or b"").decode(errors="replace"), message.value)
        self._read_up_to = held.stop

    def save(self) -> None:
        unsaved, self._memory.unsaved = self._memory.unsaved, {}
        messages = [
            Outgoing(
                self._home.topic,
                f"{self._prefix}{kind.__struct_config__.tag}/{key}".encode(),
                None if record is None else _encoded(record),
                self._home.number,
            )
            for (kind, key), record in unsaved.items()
        ]
        if messages:
            self._broker.send(messages)

    def _restore(self, name: str, value: bytes) -> None:
        tag, _, key = name.removeprefix(self._prefix).partition("/")
        if name.startswith(self._prefix) and (kind := _KINDS.get(tag)):
            self._memory.restore(kind, key, self._decoded(name, value, kind) if value else None)

    def _decoded(self, name: str, value: bytes, kind: type[Record]) -> Record:
        """To skip what cannot be read might be to overlook a tripped breaker or a silence."""
        try:
            envelope = msgspec.json.decode(value, type=_Envelope)
            if envelope.format <= FORMAT_VERSION:
                return msgspec.json.decode(envelope.record, type=kind)
        except msgspec.DecodeError as error:
            raise UserError(f"{name} in {self._home.topic} is damaged: {error}") from error
        raise UserError(
            f"{self._home.topic} has format {envelope.format}, and this gpusleuth reads up to"
            f" {FORMAT_VERSION}: upgrade it"
        )
