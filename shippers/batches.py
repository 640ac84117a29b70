"""Turns chunks into one sender's numbered batches, fit to leave the node."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec

from gpusleuth.schemas.batch import BatchHeader, Chunk
from gpusleuth.schemas.codec import own_codec
from gpusleuth.shippers.courier import Parcel
from gpusleuth.shippers.masking import Masker
from gpusleuth.shippers.packing import Encoded, message, pack


class Batch(NamedTuple):
    header: BatchHeader
    parts: list[Encoded]
    parcel: Parcel


class Batches:
    """One epoch. `on_unfit` is told how many rows could not be encoded, and why."""

    def __init__(
        self,
        on_unfit: Callable[[int, str], None],
        *,
        cluster: str,
        node: str,
        boot_id: str | None = None,
        replay: str | None = None,
    ) -> None:
        self._on_unfit = on_unfit
        self._masker = Masker()
        self._announcement = own_codec("NodeBatch").announcement()
        self._next = BatchHeader(
            cluster=cluster,
            node=node,
            boot_id=boot_id,
            epoch=time.time_ns() // 1000,
            seq=0,
            watermark_ms=0,
            replay=replay,
        )

    def of(self, chunks: Iterable[Chunk], watermark_ms: int, final: bool) -> Iterator[Batch]:
        masked = ([self._masker.masked(block) for block in chunk] for chunk in chunks)
        for parts, is_last in pack(masked, self._on_unfit):
            header = msgspec.structs.replace(
                self._next, watermark_ms=watermark_ms, final=final and is_last
            )
            self._next = msgspec.structs.replace(self._next, seq=header.seq + 1)
            parcel = Parcel(header.key.encode(), message(header, parts), self._announcement)
            yield Batch(header, parts, parcel)
