"""Avro single-object encoding: a marker, the writer schema's fingerprint, then the record."""

import io
import json
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Any, TypeVar

import fastavro
import msgspec
from fastavro.schema import fingerprint, to_parsing_canonical_form

from gpusleuth.schemas.definitions import Row, Schema, schema_of

MARKER = b"\xc3\x01"
PREFIX_BYTES = len(MARKER) + 8
_FRAME_BYTES = 5

StructT = TypeVar("StructT", bound=msgspec.Struct)


class DecodeError(ValueError):
    """The message is not a record of the expected kind; the text says why."""


class UnknownSchemaError(DecodeError):
    """The writer's schema has not been published, or not been read yet."""


def fingerprint_of(schema: Schema) -> str:
    """The CRC-64-AVRO fingerprint, as the hex of its bytes on the wire."""
    return str(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))


def writer_fingerprint(message: bytes) -> str:
    if len(message) < PREFIX_BYTES or not message.startswith(MARKER):
        raise DecodeError("not Avro single-object encoding: the marker C3 01 is missing")
    return message[len(MARKER) : PREFIX_BYTES].hex()


def confluent_framed(message: bytes, schema_id: int) -> bytes:
    """The same record behind a zero and the id that a schema registry gave its schema."""
    return b"\0" + schema_id.to_bytes(4, "big") + message[PREFIX_BYTES:]


def confluent_id(message: bytes) -> int | None:
    """None unless it has Confluent's framing."""
    is_framed = len(message) > _FRAME_BYTES and message[0] == 0
    return int.from_bytes(message[1:_FRAME_BYTES], "big") if is_framed else None


def single_object(framed: bytes, fingerprint: str) -> bytes:
    return MARKER + bytes.fromhex(fingerprint) + framed[_FRAME_BYTES:]


class Codec:
    """Writes one record type, and reads it as written by any version.

    `look_up` is asked once for each foreign fingerprint, and returns that schema or None.
    """

    def __init__(self, name: str, look_up: Callable[[str], Schema | None] = lambda _: None) -> None:
        self.name = name
        self.schema = schema_of(name)
        self.fingerprint = fingerprint_of(self.schema)
        self._look_up = look_up
        self._prefix = MARKER + bytes.fromhex(self.fingerprint)
        self._parsed = fastavro.parse_schema(self.schema)
        self._writers = {self.fingerprint: self._parsed}

    def announcement(self) -> tuple[bytes, bytes]:
        """The key and value that publish this schema on the schemas topic."""
        return self.fingerprint.encode(), json.dumps(self.schema).encode()

    def encode(self, record: Row | msgspec.Struct) -> bytes:
        if isinstance(record, msgspec.Struct):
            record = msgspec.to_builtins(record, builtin_types=(datetime,))
        buffer = io.BytesIO()
        buffer.write(self._prefix)
        fastavro.schemaless_writer(buffer, self._parsed, record)
        return buffer.getvalue()

    def decode(self, message: bytes) -> Row:
        writer = self._writer(writer_fingerprint(message))
        buffer = io.BytesIO(message)
        buffer.seek(PREFIX_BYTES)
        reader = None if writer is self._parsed else self._parsed
        try:
            record: Any = fastavro.schemaless_reader(buffer, writer, reader)
        except EOFError as error:
            raise DecodeError(f"not a {self.name}: it ends before the record does") from error
        except Exception as error:  # fastavro raises whatever the corrupt bytes lead it to
            raise DecodeError(f"not a {self.name}: {type(error).__name__}: {error}") from error
        if extra := len(message) - buffer.tell():
            raise DecodeError(f"not a {self.name}: {extra} bytes follow the record")
        return dict(record)

    def decode_as(self, message: bytes, struct: type[StructT]) -> StructT:
        try:
            return msgspec.convert(self.decode(message), struct)
        except msgspec.ValidationError as error:
            raise DecodeError(f"not a {self.name}: {error}") from error

    def _writer(self, wanted: str) -> Any:
        if wanted not in self._writers:
            schema = self._look_up(wanted)
            if schema is None:
                raise UnknownSchemaError(f"no published schema has the fingerprint {wanted}")
            try:
                self._writers[wanted] = fastavro.parse_schema(schema)
            except Exception as error:
                raise DecodeError(f"the schema {wanted} is not valid Avro: {error}") from error
        return self._writers[wanted]


@cache
def own_codec(name: str) -> Codec:
    """A codec that knows only this version's schema: enough for writing."""
    return Codec(name)
