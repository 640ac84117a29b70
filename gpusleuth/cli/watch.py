"""`gpusleuth watch`: one machine, live, without Kafka."""

import sys
from contextlib import ExitStack, closing
from typing import Annotated

import typer

from gpusleuth.cli import live
from gpusleuth.cli.options import (
    ConfigFile,
    Logs,
    Scrape,
    StoreLocation,
    log_to_stderr,
    require_server_extra,
)
from gpusleuth.report.json_file import json_output
from gpusleuth.report.text import say


def watch(
    seconds: Annotated[
        float | None, typer.Option(metavar="N", help="Stop after N seconds.")
    ] = None,
    json_file: live.JsonFile = None,
    exact: live.Exact = False,
    probes: live.Probes = None,
    scrape: Scrape = None,
    logs: Logs = None,
    quiet: live.Quiet = False,
    store: StoreLocation = None,
    config_file: ConfigFile = None,
) -> None:
    """Watch every GPU process on this machine, and keep its events and verdicts in the store.

    It reads what `ship` reads, and runs until Ctrl-C or SIGTERM. Meanwhile `gpusleuth verdicts` and
    `gpusleuth sql` read the store.
    """
    live.require_linux("watch")
    require_server_extra("watch")
    live.require_duration(seconds)
    live.stay_small()

    from gpusleuth.config import load_config
    from gpusleuth.local.engine import Engine
    from gpusleuth.local.recorder import Recorder
    from gpusleuth.local.session import Session
    from gpusleuth.local.targets import Stop
    from gpusleuth.report.run import print_findings, write_document
    from gpusleuth.report.terminal import News
    from gpusleuth.schemas.settings import state_home
    from gpusleuth.shippers.live.sources import build_sources
    from gpusleuth.shippers.live.state import StateFile
    from gpusleuth.sql.store import open_store

    flags = {
        "ship.exact": exact or None,
        "ship.probes": probes,
        "ship.scrape": scrape or None,
        "ship.logs": logs or None,
        "store.location": store,
    }
    config = load_config(config_file, flags)
    settings, stop = config.ship, Stop()
    # In the store's folder, so that removing the store starts everything anew.
    folder = (state_home() if config.store.url else config.store.folder) / "watch" / settings.node
    report = sys.stderr if str(json_file) == "-" else sys.stdout
    news = News(report)
    log_to_stderr()
    with ExitStack() as stack:
        database = stack.enter_context(closing(open_store(config.store)))
        database.migrate()
        positions = stack.enter_context(closing(StateFile(folder)))
        output = stack.enter_context(json_output(json_file))
        engine = Engine(config.detect, config.cluster, settings.node)
        recorder = Recorder(database, engine, folder)
        sources = build_sources(settings, positions)
        session = Session(sources, engine, settings.tick_seconds, positions=positions)
        session.listeners += [recorder.record, lambda _, revised: news.tell(revised)]
        with closing(session):
            session.start()
            say(f"watching {settings.node}, into {config.store.label}; Ctrl-C stops")
            is_late = live.time_is_up(seconds)
            with live.live_figures(session, quiet):
                session.follow(lambda: stop.is_wanted or is_late())
        findings = session.findings()
        if output:
            write_document(findings, output, exact=settings.exact)
        print_findings(findings, report, settings, brief=True)
        recorder.require_written()
