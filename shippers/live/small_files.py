"""Small files of /proc and /sys, any of which may be absent or refuse to be read."""

import os
from pathlib import Path

_MAX_BYTES = 1 << 16
_MAX_LONG = (1 << 63) - 1


def text(folder: Path, name: str) -> str:
    try:
        file = os.open(f"{folder}/{name}", os.O_RDONLY)
        try:
            return os.read(file, _MAX_BYTES).decode(errors="replace").strip()
        finally:
            os.close(file)
    except OSError:
        return ""


def whole(word: str) -> int | None:
    """None for "max", "N/A" and what no Avro long holds."""
    value = int(word) if word.isascii() and word.isdigit() and len(word) <= 20 else None
    return value if value is not None and value <= _MAX_LONG else None


def number(folder: Path, name: str) -> int | None:
    return whole(text(folder, name))


def table(folder: Path, name: str) -> dict[str, int]:
    """Lines of a name and a number, such as those of cpu.stat and meminfo."""
    lines = (line.split() for line in text(folder, name).splitlines())
    pairs = ((words[0].rstrip(":"), whole(words[1])) for words in lines if len(words) > 1)
    return {key: value for key, value in pairs if value is not None}


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []
