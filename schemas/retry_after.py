"""HTTP's Retry-After header."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

_LONGEST_S = 3600.0


def asked_pause_s(retry_after: str) -> float:
    """0 if it is missing or unreadable."""
    with suppress(ValueError, OverflowError):
        if retry_after.strip().isdigit():
            return min(int(retry_after), _LONGEST_S)
        return min(parsedate_to_datetime(retry_after).timestamp() - time.time(), _LONGEST_S)
    return 0
