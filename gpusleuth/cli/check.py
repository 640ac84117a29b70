"""`gpusleuth check`: what works on this machine."""

import json
import logging
import os

import typer

from gpusleuth.cli import live
from gpusleuth.cli.options import AsJson, ConfigFile, Scrape, require_server_extra
from gpusleuth.schemas.errors import UserError


def check(
    probes: live.Probes = None,
    scrape: Scrape = None,
    as_json: AsJson = False,
    config_file: ConfigFile = None,
) -> None:
    """Try every source on this machine: what works, in which mode, and how to mend the rest.

    Run it as the user that will run ship, trace or watch. Exit status: 1 if a source is there but
    fails, else 0.
    """
    live.require_linux("check")
    import msgspec

    from gpusleuth.config import load_config
    from gpusleuth.local.checkup import check_sources, switched_off
    from gpusleuth.report.checks import Check, print_checks
    from gpusleuth.shippers.live.sources import build_sources
    from gpusleuth.shippers.live.state import Positions
    from gpusleuth.shippers.live.workloads import Scope

    flags = {"ship.probes": probes, "ship.scrape": scrape or None, "ship.exact": False}
    settings = load_config(config_file, flags).ship
    logging.getLogger("gpusleuth").setLevel(logging.ERROR)
    # Scoped to ourselves, so that no running job gets a probe.
    sources = build_sources(settings, Positions(), Scope(os.getpid(), "check"))
    checks = check_sources(sources) + switched_off(settings)
    try:
        require_server_extra("watch")
        checks.append(Check("server extra", "ok", "installed, for watch, stream and sql"))
    except UserError as error:
        checks.append(Check("server extra", "missing", None, [str(error)]))
    system = os.uname()
    machine = {"node": settings.node, "kernel": system.release, "machine": system.machine}
    if as_json:
        document = machine | {"root": os.geteuid() == 0, "checks": msgspec.to_builtins(checks)}
        print(json.dumps(document, indent=2))
    else:
        user = "root" if os.geteuid() == 0 else "not root, which most sources need"
        print(f"{settings.node}: Linux {system.release} on {system.machine}, {user}\n")
        print_checks(checks)
    raise typer.Exit(int(any(each.state == "failing" for each in checks)))
