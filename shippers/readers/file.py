"""An open input as readers see it: its first bytes, its first lines, and then all of it."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import PurePath
from typing import BinaryIO

from gpusleuth.shippers.framing.text import shorten, strip_noise
from gpusleuth.shippers.streams import joined, peek, pieces_of

HEAD_BYTES = 64 << 10
BLOCK_BYTES = 16 << 20
# Memory goes by the line, so a block of very short lines is handed out in parts.
MAX_BLOCK_LINES = 200_000
# Far above a log line's limit, since JSON framing must be parsed before the line is cut.
MAX_RAW_LINE_CHARS = 1 << 20
# A log that was truncated under its writer starts with a hole.
MAX_LEADING_NULS = 1 << 30

_TAIL_BYTES = 4096
# How far to look for the end of a stream that can't seek.
_LOOK_AHEAD_BYTES = 16 << 20
_PICKLE = b"\x80"
_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f\x7f]")


def _encoding(head: bytes) -> str:
    if marked := _MARKS.get(head[:2]):
        return marked
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = head[:512:2], head[1:512:2]
    for zeros, characters, name in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > 0.7 * len(zeros) and characters.count(0) < 0.1 * len(characters):
            return name
    return "utf-8"


def _ends_lines_with_cr(head: bytes) -> bool:
    """Whether it is a table as spreadsheets on a Mac still save one, and not a progress bar."""
    if b"\n" in head or b"\0" in head or head.startswith(_PICKLE):
        return False
    rows = head.split(b"\r")[:3]
    widths = ({row.count(delimiter) for row in rows} for delimiter in b",;\t")
    return len(rows) == 3 and any(len(width) == 1 and width != {0} for width in widths)


def _decode(content: bytes) -> str:
    return content.decode(errors="replace").replace("\ufeff", "")


class SavedFile:
    """Read once, front to back, so that the stream may be a pipe. UTF-16 is seen as UTF-8.

    For a section of a file, `command` is what printed it.
    """

    def __init__(
        self, path: PurePath, stream: BinaryIO, first_line: int = 1, command: str = ""
    ) -> None:
        self.path = path
        self.command = command
        self._first_line = first_line
        self._stream = stream
        self.head = stream.read(HEAD_BYTES)
        for _ in range(MAX_LEADING_NULS // HEAD_BYTES):
            if self.head.count(0) < HEAD_BYTES:
                break
            self.head = stream.read(HEAD_BYTES)
        if self.head.startswith(b"\0\0"):
            self.head = self.head.lstrip(b"\0") + stream.read(HEAD_BYTES)
        self.is_short = len(self.head) < HEAD_BYTES
        if (encoding := _encoding(self.head)) != "utf-8":
            text = codecs.iterdecode(chain([self.head], pieces_of(stream)), encoding, "replace")
            self._stream = joined(piece.encode() for piece in text)
            self.head = self._stream.read(HEAD_BYTES)
            self.is_short = len(self.head) < HEAD_BYTES
        self.head = self.head.removeprefix(codecs.BOM_UTF8)
        if _ends_lines_with_cr(self.head) and not self.is_binary:
            self.head = self.head.replace(b"\r", b"\n")
            self._stream = joined(piece.replace(b"\r", b"\n") for piece in pieces_of(self._stream))

    @cached_property
    def is_binary(self) -> bool:
        text = _decode(self.head[:8192]).replace("\0", "")
        if not text and not self.is_short:
            return True
        controls = len(_CONTROLS.findall(text))
        return controls > 1 + len(text) / 50 or text.count("\ufffd") > 1 + len(text) / 3

    @cached_property
    def sample(self) -> list[str]:
        """The first lines that aren't blank; none for a binary file."""
        if self.is_binary:
            return []
        lines = _decode(self.head).split("\n")
        whole_lines = lines if self.is_short or len(lines) == 1 else lines[:-1]
        return [line for line in strip_noise(whole_lines) if line.strip()]

    @property
    def is_empty(self) -> bool:
        return self.is_short and not self.is_binary and not self.sample

    def last_lines(self) -> list[str] | None:
        """Lines from the end that `sample` lacks, or None where the end can't be seen yet."""
        if self.is_short:
            return []
        if self._stream.seekable():
            resume = self._stream.tell()
            self._stream.seek(-_TAIL_BYTES, io.SEEK_END)
            rest = self._stream.read(_TAIL_BYTES)
            self._stream.seek(resume)
        else:
            rest, self._stream = peek(self._stream, _LOOK_AHEAD_BYTES)
            if len(rest) == _LOOK_AHEAD_BYTES:
                return None
        lines = _decode((self.head + rest)[-_TAIL_BYTES:]).split("\n")[1:]
        return [line for line in strip_noise(lines) if line.strip()]

    def content(self, limit: int) -> bytes:
        """All of it, or the first `limit` bytes. Text comes as valid UTF-8."""
        content = self.head + self._stream.read(max(0, limit - len(self.head)))
        if content.isascii() or self.is_binary or content.startswith(_PICKLE):
            return content
        return content.decode(errors="replace").encode()

    def line_blocks(self) -> Iterator[tuple[list[str], int]]:
        """Runs of lines, each with its first line's number. Only LF ends a line, as for grep."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        block, unfinished, number = self.head, "", self._first_line
        while block:
            # Files that were joined with cat have byte order marks in the middle too.
            lines = decoder.decode(block).replace("\ufeff", "").split("\n")
            lines[0] = unfinished + lines[0]
            unfinished = shorten(lines.pop().replace("\0", ""), MAX_RAW_LINE_CHARS)
            for start in range(0, len(lines), MAX_BLOCK_LINES):
                yield lines[start : start + MAX_BLOCK_LINES], number + start
            number += len(lines)
            block = self._stream.read(BLOCK_BYTES)
        if unfinished:
            yield [unfinished], number

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        """Line by line, without colour codes and carriage returns."""
        for lines, first_line in self.line_blocks():
            yield from enumerate(strip_noise(lines), first_line)
