"""Archives and checksums that depend only on the names and contents of their files."""

import gzip
import hashlib
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO


def files_under(folder: Path) -> Iterator[Path]:
    """In order of name, through links. A link that leads nowhere is listed, to fail when read."""
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            yield from files_under(path)
        else:
            yield path


def pack(folder: Path, archive: Path, epoch: int) -> None:
    """Writes a .tar, or a gzipped one under any other suffix, with `folder` at its top."""
    with ExitStack() as stack:
        stream: BinaryIO | gzip.GzipFile = stack.enter_context(archive.open("wb"))
        if archive.suffix != ".tar":
            stream = stack.enter_context(gzip.GzipFile("", "wb", fileobj=stream, mtime=epoch))
        tar = stack.enter_context(tarfile.open(fileobj=stream, mode="w"))
        for path in files_under(folder):
            status = path.stat()
            member = tarfile.TarInfo(path.relative_to(folder.parent).as_posix())
            member.size = status.st_size
            member.mtime = epoch
            member.mode = 0o755 if status.st_mode & 0o100 else 0o644
            with path.open("rb") as content:
                tar.addfile(member, content)


def sha256(path: Path) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def write_checksums(folder: Path) -> None:
    lines = [f"{sha256(path)}  {path.relative_to(folder)}\n" for path in files_under(folder)]
    (folder / "SHA256SUMS").write_text("".join(lines), encoding="utf-8")
