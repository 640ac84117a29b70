"""`gpusleuth export`: what is stored, as a Perfetto trace or over OTLP."""

import math
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from gpusleuth.cli.options import (
    ConfigFile,
    Since,
    StoreLocation,
    Until,
    log_to_stderr,
    require_server_extra,
)
from gpusleuth.investigate.periods import period_ms
from gpusleuth.report.text import say
from gpusleuth.schemas.errors import UserError

export = typer.Typer(
    help="Write a Perfetto trace of a job, or send verdicts and metrics over OTLP.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_POLL_S = 2.0
_HOUR_S = 3600


@export.command()
def perfetto(
    to: Annotated[str, typer.Option(metavar="FILE", help="The trace to write, or - for stdout.")],
    id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A verdict's id, or its start.")
    ] = None,
    job: Annotated[str | None, typer.Option(metavar="ID", help="A job, with its verdicts.")] = None,
    since: Since = None,
    until: Until = None,
    store: StoreLocation = None,
    config: ConfigFile = None,
) -> None:
    """Write a trace of an incident or a job, with a track for each rank, for ui.perfetto.dev."""
    if (id is None) == (job is None):
        raise UserError("give either a verdict's id or --job")
    if "://" in to or (to == "-" and sys.stdout.isatty()):
        raise UserError("a trace is binary: give --to the name of a file, such as job.pftrace")
    since_ms, until_ms = period_ms(since, until)
    require_server_extra("export")
    from gpusleuth.config import load_config
    from gpusleuth.export.files import opened
    from gpusleuth.export.perfetto.drawing import draw
    from gpusleuth.export.perfetto.subject import of_job, of_verdict
    from gpusleuth.export.perfetto.tracks import write
    from gpusleuth.sql.reader import open_reader

    reader = open_reader(load_config(config, {"store.location": store}).store)
    if job is None:
        subject = of_verdict(reader, reader.verdict(id or ""))
    else:
        subject = of_job(reader, job, until_ms)
    now_ms = time.time_ns() // 1_000_000
    root, ranks, notes = draw(reader, subject.between(since_ms, until_ms), now_ms)
    with opened(to) as file:
        write(root, file)
    for note in notes:
        say(note)
    say(f"wrote {subject.title} to {to}; ranks: {ranks:,}, events: {root.size:,}")


@export.command()
def otlp(
    to: Annotated[
        str | None,
        typer.Option(
            metavar="URL|FILE",
            help="An OTLP/HTTP receiver, a file, or - for stdout. Default: export.endpoint.",
        ),
    ] = None,
    since: Since = None,
    until: Until = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on as more is stored.")] = False,
    store: StoreLocation = None,
    config: ConfigFile = None,
) -> None:
    """Send verdicts as logs, and GPU and training metrics, that were stored in the last hour.

    Exit status: 1 if the receiver rejected some records, 2 if it could not be used, else 0.
    """
    if follow and until is not None:
        raise UserError("--follow has no end, so it takes no --until")
    since_s, until_s = (None if ms is None else ms // 1000 for ms in period_ms(since, until))
    require_server_extra("export")
    from gpusleuth.config import load_config
    from gpusleuth.export.files import opened
    from gpusleuth.export.otlp.exporter import Exporter
    from gpusleuth.export.otlp.sinks import PATIENCE_S, Endpoint, File, Sink
    from gpusleuth.schemas.notation import source_id
    from gpusleuth.schemas.settings import state_home
    from gpusleuth.sql.reader import open_reader

    file = None if to is None or "://" in to else to
    if file and "/" not in file and file.partition(":")[2].isdigit():
        raise UserError("put http:// before a receiver's address, or ./ before a file's name")
    flags = {"store.location": store, "export.endpoint": to if file is None else None}
    settings = load_config(config, flags)
    log_to_stderr()
    with ExitStack() as stack:
        reader = open_reader(settings.store)
        sink: Sink
        if file is not None:
            sink, target = File(stack.enter_context(opened(file, append=follow))), file
        elif target := settings.export.endpoint or "":
            sink = Endpoint(target, settings.export, math.inf if follow else PATIENCE_S)
        else:
            raise UserError("say where to: --to URL, --to FILE or export.endpoint")
        exporter = Exporter(
            reader,
            sink,
            settings.export.interval_seconds,
            in_kubernetes=settings.detect.scheduler == "kubernetes",
        )
        if follow:
            place = str(Path(file).absolute()) if file else target
            name = source_id(settings.store.label, settings.store.database, place)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                say(f"exporting from {settings.store.label} to {target}")
                for _ in exporter.follow(state_home() / "export" / f"{name:x}.json", since_s):
                    time.sleep(_POLL_S)
        else:
            until_s = exporter.now_s() + 1 if until_s is None else until_s
            exporter.once(until_s - _HOUR_S if since_s is None else since_s, until_s)
    counts = exporter.counts
    say(
        f"{'sent' if file is None else 'written'} to {target}: "
        + ", ".join(f"{k}: {counts[k]:,}" for k in counts)
    )
    if counts["rejected"] and not follow:
        raise typer.Exit(1)
