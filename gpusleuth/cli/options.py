"""Flags and start-up steps that several commands share."""

import getpass
import importlib.util
import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from gpusleuth.report.text import printable
from gpusleuth.schemas.errors import UserError

ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", "-c", metavar="FILE", help="YAML config. Default: $GPUSLEUTH_CONFIG."),
]
Brokers = Annotated[
    str | None, typer.Option("--brokers", metavar="HOST:PORT", help="Kafka bootstrap servers.")
]
StoreLocation = Annotated[
    str | None,
    typer.Option("--store", metavar="URL|FOLDER", help="A ClickHouse URL, or a folder for chDB."),
]
ListenAt = Annotated[
    str | None,
    typer.Option("--listen", metavar="[HOST:]PORT", help="Serve /metrics, /healthz and /readyz."),
]
SavedPaths = Annotated[
    list[Path],
    # An unreadable path is listed with its problem, like any other, and the rest go on.
    typer.Argument(metavar="PATH...", readable=False, help="Files, folders, or - for stdin."),
]
Scrape = Annotated[
    list[str] | None,
    typer.Option(metavar="URL", help="An inference server's metrics. Repeatable."),
]
Logs = Annotated[
    list[str] | None,
    typer.Option("--log", metavar="PATTERN", help="Job logs to follow. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Since = Annotated[
    str | None,
    typer.Option("--since", metavar="TIME", help="An age, as 2h or 7d, or an ISO time in UTC."),
]
Until = Annotated[str | None, typer.Option("--until", metavar="TIME", help="Likewise.")]
AsMarkdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a chat.")]
HtmlFile = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Also write a report that works offline."),
]


def require_one_form(as_json: bool, as_markdown: bool) -> None:
    if as_json and as_markdown:
        raise UserError("choose --json or --markdown, not both")


def has_server_extra() -> bool:
    needed = ("faust", "clickhouse_connect", "chdb", "mcp", "perfetto")
    return all(name in sys.modules or importlib.util.find_spec(name) for name in needed)


def require_server_extra(command: str) -> None:
    if not has_server_extra():
        raise UserError(
            f"`{command}` needs the server extra: run pip install '.[server]' in a gpusleuth clone"
        )


def current_user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return printable(getpass.getuser())
    return "unknown"


def log_to_stderr() -> None:
    """One timestamped line an event from gpusleuth's own loggers, for long-running commands."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("gpusleuth")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
