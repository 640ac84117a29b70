"""The file that `trace --json` and `watch --json` write, often as root for someone else."""

import errno
import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

from gpusleuth.schemas.errors import UserError


@contextmanager
def json_output(path: Path | None, owner: tuple[int, int] | None = None) -> Iterator[TextIO | None]:
    """Opened at the start, so that a wrong path costs no run. A new file goes to `owner`.

    Until there is a document, an old file stays as it is. Without one, no new file is left.
    """
    if path is None or str(path) == "-":
        yield sys.stdout if path else None
        return
    document = io.StringIO()
    with _writing(path):
        is_new = not os.path.lexists(path)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_EXCL if is_new else 0), 0o666)
    try:
        if is_new and owner:
            with _writing(path):
                os.fchown(descriptor, *owner)
        yield document
    finally:
        with _writing(path), os.fdopen(descriptor, "wb") as file:
            if content := document.getvalue().encode():
                _overwrite(file, content)
            elif is_new:
                with suppress(OSError):
                    if os.path.samestat(path.lstat(), os.fstat(descriptor)):
                        path.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def _overwrite(file: BinaryIO, content: bytes) -> None:
    """In place, which keeps its owner and links. The room comes first, in case there is none."""
    before = os.fstat(file.fileno())
    if not stat.S_ISREG(before.st_mode):
        file.write(content)
        return
    try:
        if len(content) > before.st_size:
            os.posix_fallocate(file.fileno(), before.st_size, len(content) - before.st_size)
    except OSError as error:
        file.truncate(before.st_size)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
    file.write(content)
    file.truncate()
