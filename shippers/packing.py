"""Packs chunks into NodeBatch messages of a bounded size, encoding each record once."""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import fastavro

from gpusleuth.schemas.batch import BatchHeader, Block, Chunk
from gpusleuth.schemas.codec import MARKER, own_codec
from gpusleuth.schemas.definitions import schema_of, signals
from gpusleuth.schemas.row_encoder import avro_long, encode_rows
from gpusleuth.schemas.topics import MAX_MESSAGE_BYTES

# The rest of a message is for its header and key.
MAX_RECORD_BYTES = MAX_MESSAGE_BYTES - 10_000
_ROWS_A_SLICE = 1000
_CUT_SHORT = "cut short to fit one Kafka message"

OnUnfit = Callable[[int, str], None]


class Encoded(NamedTuple):
    signal: str
    rows: int
    content: bytes
    block: Block


@cache
def _field_schemas() -> dict[str, Any]:
    fields = schema_of("NodeBatch")["fields"]
    return {field["name"]: fastavro.parse_schema(field["type"]) for field in fields}


def _avro(schema: Any, value: Any) -> bytes:
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, schema, value)
    return buffer.getvalue()


def clipped(block: Block, characters: int) -> Block:
    """With every text valid UTF-8, and no longer than given."""

    def clip(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return value[:characters].encode(errors="backslashreplace").decode()

    columns: dict[str, Any] = {
        name: list(map(clip, cells)) for name, cells in block.columns.items()
    }
    return Block(block.signal, columns, {name: clip(value) for name, value in block.shared.items()})


def encode(block: Block) -> Encoded:
    try:
        content = encode_rows(block)
    except UnicodeEncodeError:  # a file's name, or a string in a dump, need not be Unicode
        content = encode_rows(clipped(block, MAX_RECORD_BYTES))
    return Encoded(block.signal, len(block), content, block)


def _size(parts: Iterable[Encoded]) -> int:
    return sum(len(part.content) for part in parts)


def _slice(block: Block, start: int, stop: int) -> Block:
    columns = {name: cells[start:stop] for name, cells in block.columns.items()}
    return Block(block.signal, columns, block.shared)


def _marked_cut_short(block: Block) -> Block:
    if block.signal != "dumps":
        return block
    return Block.of_rows("dumps", [row | {"problem": _CUT_SHORT} for row in block.rows()])


def _whole(blocks: list[Block]) -> list[Encoded]:
    """Blocks that cannot be split give up long texts, then their oldest rows, until they fit."""
    characters = MAX_RECORD_BYTES
    while _size(parts := list(map(encode, blocks))) > MAX_RECORD_BYTES:
        largest = max(range(len(blocks)), key=lambda index: len(parts[index].content))
        block = blocks[largest]
        if not characters:
            raise ValueError(f"a row of {block.signal} is larger than a Kafka message")
        if characters > 1000 or len(block) == 1:
            characters //= 4
            blocks[largest] = clipped(block, characters)
        else:
            blocks[largest] = _slice(block, len(block) // 2, len(block))
        blocks = list(map(_marked_cut_short, blocks))
    return parts


def _split(block: Block, rows: int) -> Iterator[list[Encoded]]:
    cuts = list(range(0, len(block), rows))
    if rows == _ROWS_A_SLICE:
        cuts = list(map(block.cut_at, cuts))
    for start, stop in pairwise(sorted({*cuts, len(block)})):
        piece = _slice(block, start, stop)
        if len(piece) == 1:
            yield _whole([piece])
        elif _size(parts := [encode(piece)]) <= MAX_RECORD_BYTES:
            yield parts
        else:
            yield from _split(piece, max(1, len(piece) // 4))


def _units(chunk: Chunk) -> list[list[Encoded]]:
    blocks = [block for block in chunk if len(block)]
    if len(blocks) != 1:
        return [_whole(blocks)]
    if (
        len(blocks[0]) <= _ROWS_A_SLICE
        and len((part := encode(blocks[0])).content) <= MAX_RECORD_BYTES
    ):
        return [[part]]
    return list(_split(blocks[0], _ROWS_A_SLICE))


def _fit_rows(block: Block, start: int, stop: int) -> list[int]:
    try:
        piece = _slice(block, start, stop)
        encode(piece)
        return list(range(start, start + min(map(len, piece.columns.values()), default=0)))
    except Exception:
        if stop - start <= 1:
            return []
    middle = (start + stop) // 2
    return _fit_rows(block, start, middle) + _fit_rows(block, middle, stop)


def _fit_units(chunk: Chunk, on_unfit: OnUnfit) -> list[list[Encoded]]:
    try:
        return _units(chunk)
    except Exception as error:  # a source's odd value can lead the encoder to any error
        problem = f"a row cannot be encoded: {error}"
    try:
        units = _units([block.picked(_fit_rows(block, 0, len(block))) for block in chunk])
    except Exception:
        units = []
    on_unfit(sum(map(len, chunk)) - sum(part.rows for unit in units for part in unit), problem)
    return units


def pack(
    chunks: Iterable[Chunk], on_unfit: OnUnfit | None = None
) -> Iterator[tuple[list[Encoded], bool]]:
    """The records of each message, and whether it is the last. There is always one.

    With `on_unfit`, rows that cannot be encoded are left out, and it is told how many and why.
    """
    parts: list[Encoded] = []
    size = 0
    for chunk in chunks:
        for unit in _fit_units(chunk, on_unfit) if on_unfit else _units(chunk):
            if size + _size(unit) > MAX_RECORD_BYTES:
                yield parts, False
                parts, size = [], 0
            parts += unit
            size += _size(unit)
    yield parts, True


def message(header: BatchHeader, parts: Iterable[Encoded]) -> bytes:
    """The same bytes as the NodeBatch codec gives for these records."""
    counts: Counter[str] = Counter()
    items = defaultdict(list)
    for part in parts:
        counts[part.signal] += part.rows
        items[part.signal].append(part.content)
    pieces = [MARKER, bytes.fromhex(own_codec("NodeBatch").fingerprint)]
    for name, schema in _field_schemas().items():
        if name not in signals():
            pieces.append(_avro(schema, getattr(header, name)))
        elif counts[name]:
            pieces += [avro_long(counts[name]), *items[name], b"\0"]
        else:
            pieces.append(b"\0")
    return b"".join(pieces)
