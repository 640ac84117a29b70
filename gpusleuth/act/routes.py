"""Checks the routes against the patterns: one that can never match pages no one."""

import difflib

from gpusleuth.act.breaker import PATTERN as BREAKER
from gpusleuth.act.settings import ActSettings
from gpusleuth.detectors.settings import DetectSettings


def misspelt_pattern(act: ActSettings, detect: DetectSettings) -> str | None:
    named = [(n, pattern) for n, route in enumerate(act.routes) for pattern in route.patterns]
    if not named:
        return None
    from gpusleuth.detectors.catalog import Catalog  # it loads the whole engine

    known = [*Catalog(detect).by_id, BREAKER]
    for number, pattern in named:
        if pattern not in known:
            hint = "".join(
                f" (did you mean {c}?)" for c in difflib.get_close_matches(pattern, known, 1)
            )
            return f"act.routes[{number}]: there is no pattern {pattern!r}{hint}"
    return None
