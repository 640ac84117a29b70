"""A training's metrics as CSV: Lightning's, an export from a tracker, or a program's own."""

import re
from collections.abc import Iterator

from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.readers.file import SavedFile
from gpusleuth.shippers.readers.interface import Format
from gpusleuth.shippers.readers.metric_rows import chunks_of, is_of_training
from gpusleuth.shippers.readers.table import header_of, number, rows_of

_FORMAT = Format("metrics-csv", "job")
# Such as "RuntimeError: ...", which no row begins with, even one that was cut off.
_MESSAGE = re.compile(r"[A-Za-z][\w.]*: |Killed$")
# TensorBoard's download names its one metric only in the file's name.
_TENSORBOARD = ["Wall time", "Step", "Value"]
_LONG_FORM = re.compile(r"[,;\t]\"?[\w/]*loss|^\"?[\w/]*loss")


def recognise(file: SavedFile) -> Format | None:
    if not (names := header_of(file)):
        return None
    lower = {name.lower() for name in names}
    if {"step", "value"} <= lower:
        fits = names == _TENSORBOARD or any(map(_LONG_FORM.search, file.sample))
    else:
        fits = is_of_training(dict.fromkeys(names))
    # A log can begin with a table, and its end must not go unread.
    last = (file.last_lines() or file.sample)[-3:]
    if _MESSAGE.match(last[-1]):
        return None
    cells = (cell for line in last for cell in re.split('[,;\t"]', line))
    return _FORMAT if fits and any(number(cell) is not None for cell in cells) else None


def read(file: SavedFile, format: Format, shared: Row) -> Iterator[Chunk]:
    rows = rows_of(file)
    if header_of(file) == _TENSORBOARD:
        tag = re.sub(r".*[-_]tag[-_]", "", file.path.stem)
        rows = ((line, {"step": row["Step"], tag: row["Value"]}) for line, row in rows)
    return chunks_of(rows, shared)
