"""What `trace` and `watch` share."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpusleuth.schemas.errors import UserError

if TYPE_CHECKING:
    from gpusleuth.local.session import Session


class ProbeMode(StrEnum):
    auto = "auto"
    multi = "multi"
    perf = "perf"
    off = "off"


JsonFile = Annotated[
    Path | None,
    typer.Option(
        "--json",
        metavar="FILE",
        help="Also write the verdicts and calls as JSON. - is standard output.",
    ),
]
Exact = Annotated[
    bool, typer.Option("--exact", help="Count and time every call, at 3 to 15 microseconds each.")
]
Probes = Annotated[
    ProbeMode | None,
    typer.Option(metavar="MODE", help="The kind of uprobe: auto, multi, perf or off."),
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no live figures.")]


def require_linux(command: str) -> None:
    if not sys.platform.startswith("linux"):
        raise UserError(f"`{command}` needs Linux")


def require_duration(seconds: float | None) -> None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise UserError("--seconds must be a number above 0")


def time_is_up(seconds: float | None) -> Callable[[], bool]:
    deadline = time.monotonic() + (seconds or math.inf)
    return lambda: time.monotonic() >= deadline


def stay_small() -> None:
    """Call before polars loads: a thread on every core would disturb what is being measured."""
    os.environ.setdefault("POLARS_MAX_THREADS", "1")


@contextmanager
def live_figures(session: Session, quiet: bool) -> Iterator[None]:
    from gpusleuth.local.latencies import RECENT_S
    from gpusleuth.report.calls import table
    from gpusleuth.report.live import FOOTER_LINES, LiveView
    from gpusleuth.report.terminal import one_line

    def lines() -> list[str]:
        calls = session.calls.recent() or session.ranges.recent()
        notes = [one_line(each) for each in session.engine.verdicts() if each.status == "open"][:2]
        if not calls and not notes:
            return []
        return table(f"Last {RECENT_S} s", calls, FOOTER_LINES - 1 - len(notes)) + notes

    if quiet:
        yield
        return
    view = LiveView()
    session.listeners.append(lambda *_: view.show(lines))
    try:
        yield
    finally:
        view.close()
