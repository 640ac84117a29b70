"""The `gpusleuth` command. Command modules import what they need only when they run."""

import importlib
import os
import sys
from typing import Annotated

import typer

from gpusleuth.report.text import say
from gpusleuth.schemas.errors import UserError

COMMANDS = (
    "diagnose",
    "demo",
    "trace",
    "watch",
    "check",
    "ship",
    "hook",
    "nvtx",
    "stream",
    "act",
    "replay",
    "dlq",
    "verdicts",
    "explain",
    "fleet",
    "sql",
    "export",
    "mcp",
    "patterns",
    "validate",
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gpusleuth {version('gpusleuth')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Name the root cause of a broken GPU job: which rank, GPU or node, why, and what to do."""


def main() -> None:
    wanted = [name for name in COMMANDS if name in sys.argv[1:2]] or COMMANDS
    for name in wanted:
        command = getattr(importlib.import_module(f"gpusleuth.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
            continue
        # Flags that follow a traced command are that command's.
        app.command(name, context_settings={"allow_interspersed_args": name != "trace"})(command)
    try:
        app(prog_name="gpusleuth")
    except UserError as error:
        say(str(error))
        sys.exit(2)
    except BrokenPipeError:
        # The reader, such as `head`, has left; keep Python from complaining at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
