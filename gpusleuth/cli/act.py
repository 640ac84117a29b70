"""`gpusleuth act`: pages and drains, and the controls over both."""

import json
import logging
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpusleuth.cli.options import (
    AsJson,
    Brokers,
    ConfigFile,
    ListenAt,
    StoreLocation,
    current_user,
    log_to_stderr,
    require_server_extra,
)
from gpusleuth.report.text import printable, utc_time
from gpusleuth.schemas.errors import UserError

if TYPE_CHECKING:
    from gpusleuth.act.controls import Controls
    from gpusleuth.config import Config

act = typer.Typer(invoke_without_command=True, subcommand_metavar="[COMMAND]")

Reason = Annotated[str, typer.Option(metavar="TEXT", help="For the audit table.")]


@act.callback()
def _serve(
    context: typer.Context,
    config: ConfigFile = None,
    brokers: Brokers = None,
    store: StoreLocation = None,
    listen: ListenAt = None,
) -> None:
    """Page once for each incident, and drain nodes if that is switched on.

    With no command it follows the verdict topic until SIGTERM or Ctrl-C.
    """
    require_server_extra("act")
    logging.getLogger().addHandler(logging.NullHandler())
    if context.invoked_subcommand:
        context.obj = config, brokers
        return
    from gpusleuth.act.routes import misspelt_pattern
    from gpusleuth.act.service import Service
    from gpusleuth.config import load_config
    from gpusleuth.monitoring import monitoring
    from gpusleuth.sql.reader import Reader, demo_or

    flags = {"kafka.brokers": brokers, "store.location": store, "act.listen": listen}
    settings = load_config(config, flags)
    log_to_stderr()
    # Only a warning, since a plug-in's patterns may be installed beside the workers alone.
    if problem := misspelt_pattern(settings.act, settings.detect):
        logging.getLogger(__name__).warning("%s", problem)
    reader = Reader(demo_or(settings.store))
    service = Service(settings.cluster, settings.act, settings.kafka, settings.stream, reader)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: service.stop())
    with monitoring(settings.act.listen, service.vitals):
        service.run()


def _settings(context: typer.Context, config: Path | None, brokers: str | None) -> "Config":
    from gpusleuth.config import load_config

    outer_config, outer_brokers = context.obj
    return load_config(config or outer_config, {"kafka.brokers": brokers or outer_brokers})


def _controls(settings: "Config") -> "Controls":
    from gpusleuth.act.controls import Controls

    return Controls(settings.kafka, settings.cluster, settings.act, current_user())


@act.command()
def status(
    context: typer.Context,
    as_json: AsJson = False,
    config: ConfigFile = None,
    brokers: Brokers = None,
) -> None:
    """Show when act last ran, the breaker, the silences and the open incidents."""
    found = _controls(_settings(context, config, brokers)).status()
    if as_json:
        print(json.dumps(found))
        return
    tripped_at = found["breaker_tripped_at"]
    lines = [
        "Cluster {cluster}: act was last seen at {last_seen_at}; {setup}.".format(**found),
        f"The breaker tripped at {tripped_at}." if tripped_at else "The breaker has not tripped.",
    ]
    for each in found["silences"]:
        lines.append("Silence {id}: {nodes} until {until}, by {by}: {reason}".format(**each))
    for each in found["incidents"]:
        paged = f"paged: {', '.join(each['paged']) or 'no one'}"
        lines.append("Incident {id}: {title}".format(**each))
        lines.append("  " + "; ".join(filter(None, (paged, each["drain"]))))
    print("\n".join(map(printable, lines)))


@act.command()
def close(
    context: typer.Context,
    id: Annotated[str, typer.Argument(metavar="ID", help="An incident's, or a verdict's.")],
    reason: Reason,
    config: ConfigFile = None,
    brokers: Brokers = None,
) -> None:
    """Close an incident's pages. It then pages and drains no more."""
    _controls(_settings(context, config, brokers)).close(id, reason)
    print(printable(f"Closed the incident {id}."))


@act.command()
def silence(
    context: typer.Context,
    nodes: Annotated[str, typer.Argument(help="As gpu-[01-04],login1 or as gpu-*.")],
    lasts: Annotated[str, typer.Option("--for", metavar="TIME", help="As 30m, 4h or 2d.")],
    reason: Reason,
    config: ConfigFile = None,
    brokers: Brokers = None,
) -> None:
    """Neither page for these nodes nor drain them, as during maintenance."""
    from gpusleuth.investigate.periods import span_s

    if (seconds := span_s(lasts)) is None:
        raise UserError(f"--for takes a time such as 30m, 4h or 2d, not {lasts!r}")
    settings = _settings(context, config, brokers)
    controls = _controls(settings)
    id = controls.silence(nodes, round(1000 * seconds), reason)
    until = utc_time(controls.memory.now_ms() + round(1000 * seconds))
    print(f"Silence {id}: {nodes} of the cluster {settings.cluster}, until {until}.")


@act.command()
def unsilence(
    context: typer.Context,
    id: Annotated[str, typer.Argument(metavar="ID", help="As `act status` lists it.")],
    config: ConfigFile = None,
    brokers: Brokers = None,
) -> None:
    """End a silence early."""
    _controls(_settings(context, config, brokers)).unsilence(id)
    print(f"Lifted the silence {id}.")


@act.command()
def reset(
    context: typer.Context, reason: Reason, config: ConfigFile = None, brokers: Brokers = None
) -> None:
    """Let draining go on after the breaker has tripped."""
    settings = _settings(context, config, brokers)
    was_tripped = _controls(settings).reset(reason)
    state = "is reset" if was_tripped else "had not tripped"
    print(f"The breaker of the cluster {settings.cluster} {state}.")


@act.command()
def test(
    context: typer.Context,
    receiver: Annotated[str, typer.Argument(help="Its name under act.receivers.")],
    config: ConfigFile = None,
) -> None:
    """Open a page on one receiver, and close it ten seconds later. It needs no Kafka."""
    import time

    from gpusleuth.act.controls import trial_page
    from gpusleuth.act.receivers import open_receiver

    settings = _settings(context, config, None)
    if receiver not in settings.act.receivers:
        known = ", ".join(settings.act.receivers) or "none"
        raise UserError(f"act.receivers has no {receiver!r}; it has {known}")
    service = open_receiver(receiver, settings.act.receivers[receiver])
    page = trial_page(settings.cluster, current_user())
    if not service.reaches(page):
        raise UserError(f"{receiver} has no channel, and its owners lack {current_user()}")
    try:
        handle = service.send(page, {})
        print(f"Opened the page {page.key} on {receiver}.", flush=True)
        with suppress(KeyboardInterrupt):
            time.sleep(10)
        service.send(replace(page, ending="resolved"), handle)
    except UserError as error:
        raise UserError(f"act.receivers.{receiver} did not take the page: {error}") from error
    print("Closed it.")
