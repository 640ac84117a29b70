"""Times as people give them."""

import re
import time
from datetime import UTC, datetime

from gpusleuth.schemas.errors import UserError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AGO = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", re.ASCII)
_HOW = "an age such as 30m, 2h or 7d, or a time such as 2026-03-02T09:00"
_LATEST_MS = 9_000_000_000_000


def span_s(text: str) -> float | None:
    span = _AGO.fullmatch(text.strip())
    return float(span[1]) * _SECONDS[span[2]] if span else None


def moment_ms(text: str | None, name: str) -> int | None:
    if text is None:
        return None
    try:
        if (ago_s := span_s(text)) is not None:
            seconds = time.time() - ago_s
        else:
            moment = datetime.fromisoformat(text.strip().removesuffix(" UTC"))
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        raise UserError(f"`{name}` takes {_HOW}, not {text!r}") from None
    return min(max(round(seconds * 1000), 0), _LATEST_MS)


def period_ms(since: str | None, until: str | None) -> tuple[int | None, int | None]:
    since_ms, until_ms = moment_ms(since, "since"), moment_ms(until, "until")
    if since_ms is not None and until_ms is not None and since_ms >= until_ms:
        raise UserError("`since` must come before `until`")
    return since_ms, until_ms
