"""`gpusleuth trace`: why one command's GPU waits."""

import logging
import sys
from contextlib import closing, suppress
from typing import Annotated

import typer

from gpusleuth.cli import live
from gpusleuth.cli.options import ConfigFile, Scrape
from gpusleuth.report.json_file import json_output
from gpusleuth.report.text import printable, say
from gpusleuth.schemas.errors import UserError

# They hold other jobs' news.
_NOT_TRACED = {"ship.logs": [], "ship.dumps": [], "ship.journal": False, "ship.kubernetes": False}


def trace(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- CMD...", help="The command to run.")
    ] = None,
    pid: Annotated[
        int | None, typer.Option("--pid", "-p", metavar="PID", help="Follow a running process.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(metavar="N", help="Stop after N seconds, and end CMD.")
    ] = None,
    json_file: live.JsonFile = None,
    exact: live.Exact = False,
    probes: live.Probes = None,
    scrape: Scrape = None,
    user: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Run CMD as this user. Default: whoever ran sudo."),
    ] = None,
    quiet: live.Quiet = False,
    config_file: ConfigFile = None,
) -> None:
    """Time the CUDA calls of a command and its children, and say what delayed them.

    The probes need root. All of gpusleuth's own output goes to standard error.

    Exit status: the command's, if it failed. Otherwise 1 with a warning or critical verdict, 2 if
    nothing was measured, and 0.
    """
    live.require_linux("trace")
    if bool(command) == (pid is not None):
        raise UserError("give either a command, as in `trace -- python train.py`, or --pid")
    if user and not command:
        raise UserError("--user goes with a command, not with --pid")
    live.require_duration(seconds)

    from gpusleuth.config import load_config
    from gpusleuth.local.targets import Command, Running, Stop, account_for
    from gpusleuth.shippers.live.source import now_ms

    flags = {"ship.exact": exact or None, "ship.probes": probes, "ship.scrape": scrape or None}
    config = load_config(config_file, _NOT_TRACED | flags)
    settings, account, since_ms = config.ship, account_for(user), now_ms()
    variables = {"GPUSLEUTH_ANNOTATE": "1"} if settings.annotations else {}
    keeps_stdout = str(json_file) != "-"
    target = (
        Command(command or (), account, variables, keeps_stdout=keeps_stdout)
        if pid is None
        else Running(pid)
    )
    child = target if isinstance(target, Command) else None

    with json_output(json_file, account and (account.pw_uid, account.pw_gid)) as output:
        stop = None if child else Stop()
        if child:
            child.forward_signals()

        live.stay_small()
        from gpusleuth.local.engine import Engine
        from gpusleuth.local.session import Session
        from gpusleuth.report.run import print_findings, write_document
        from gpusleuth.shippers.live.sources import build_sources
        from gpusleuth.shippers.live.state import Positions
        from gpusleuth.shippers.live.workloads import Scope

        # The sources' troubles are listed at the end, not among the command's lines.
        logging.getLogger("gpusleuth").setLevel(logging.ERROR)
        engine = Engine(config.detect, config.cluster, settings.node)
        scope = Scope(target.pid, f"{target.name}-{target.pid}")
        sources = build_sources(settings, Positions(), scope)
        with closing(Session(sources, engine, settings.tick_seconds, since_ms=since_ms)) as session:
            if problem := session.start():
                say(f"the probes are unavailable, so no CUDA call will be seen: {problem}")
            if child:
                child.release()
            else:
                say(f"tracing {target.name}, pid {target.pid}; Ctrl-C stops")
            is_late = live.time_is_up(seconds)
            with live.live_figures(session, quiet):
                session.follow(
                    lambda: target.has_ended() or is_late() or bool(stop and stop.is_wanted)
                )
        status = child.wait() if child and child.has_ended() else None
        if child and status is None:
            child.end()
        findings = session.findings()
        if output:
            write_document(
                findings, output, exact=settings.exact, exit_status=_as_a_shell_would(status)
            )
        with suppress(OSError):  # after a hang-up, the exit status still counts
            print_findings(findings, sys.stderr, settings)
            if status:
                how = f"with status {status}" if status > 0 else f"on signal {-status}"
                print(printable(f"{target.name} ended {how}."), file=sys.stderr)
    is_alarmed = any(verdict.is_alarm for verdict in findings.verdicts)
    raise typer.Exit(_as_a_shell_would(status) or (1 if is_alarmed else 2 * findings.is_blind))


def _as_a_shell_would(status: int | None) -> int | None:
    return 128 - status if status and status < 0 else status
