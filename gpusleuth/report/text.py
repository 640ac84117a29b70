"""Plain lines, in which nothing that a job printed can act on the reader's terminal."""

import re
import sys
from datetime import UTC, datetime

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line, with control characters spelt out."""
    flat = text.replace("\t", " ").replace("\n", " ")
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), flat)


def utc_time(unix_ms: int) -> str:
    seconds = min(max(unix_ms // 1000, 0), 1 << 33)
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def say(text: str) -> None:
    """A word from the command itself, apart from its output."""
    print(f"gpusleuth: {printable(text)}", file=sys.stderr, flush=True)
