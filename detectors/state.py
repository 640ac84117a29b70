"""The stored form of a stage's state."""

import zlib
from typing import TypeVar

import msgspec

from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.findings import FindingBatch

VERSION = 1
_REMEMBERED_EPOCHS = 4
_REMEMBERED_LATE = 10_000

StateT = TypeVar("StateT", bound=msgspec.Struct)
ValueT = TypeVar("ValueT")


def dump_state(state: msgspec.Struct) -> bytes:
    return bytes([VERSION]) + msgspec.msgpack.encode(state)


def load_state(snapshot: bytes, struct: type[StateT]) -> StateT:
    if snapshot and snapshot[0] > VERSION:
        raise UserError(
            f"the checkpoint has format {snapshot[0]}, and this gpusleuth reads up to {VERSION}:"
            " upgrade it"
        )
    try:
        return msgspec.msgpack.decode(snapshot[1:], type=struct)
    except msgspec.DecodeError as error:
        raise UserError(f"the checkpoint is damaged: {error}") from error


def pack(value: object) -> bytes:
    """For what is kept long and seldom read: as objects it takes fifty times the memory."""
    return zlib.compress(msgspec.msgpack.encode(value), 1)


def unpack(packed: bytes, kind: type[ValueT]) -> ValueT:
    return msgspec.msgpack.decode(zlib.decompress(packed), type=kind)


class Cursor(msgspec.Struct):
    """The last batch taken from each recent start of one shipper."""

    last: dict[int, tuple[int, int]] = {}
    late: dict[str, None] = {}

    def advance(self, epoch: int, seq: int, part: int = 0) -> bool:
        """False for a batch that was taken before."""
        if part < 0:
            return self._take_late(f"{epoch}/{seq}/{part}")
        if epoch in self.last and (seq, part) <= self.last[epoch]:
            return False
        self.last[epoch] = (seq, part)
        if len(self.last) > _REMEMBERED_EPOCHS:
            del self.last[next(iter(self.last))]
        return True

    def _take_late(self, name: str) -> bool:
        if name in self.late:
            return False
        self.late[name] = None
        if len(self.late) > _REMEMBERED_LATE:
            del self.late[next(iter(self.late))]
        return True


def as_late(batch: FindingBatch) -> FindingBatch:
    """For one that follows its successors: a negative part gets it past a Cursor, once.

    Its running summaries are left out, since they would replace newer ones.
    """
    findings = [found for found in batch.findings if "as_of" not in found.details]
    return msgspec.structs.replace(batch, part=min(batch.part, ~batch.part), findings=findings)
