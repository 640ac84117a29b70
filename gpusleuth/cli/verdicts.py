"""`gpusleuth verdicts`: what the stream job has concluded, and what people think of it."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from gpusleuth.cli.options import (
    AsJson,
    ConfigFile,
    Since,
    StoreLocation,
    Until,
    current_user,
    require_server_extra,
)
from gpusleuth.investigate.periods import period_ms
from gpusleuth.report.text import printable, say
from gpusleuth.schemas.errors import UserError

if TYPE_CHECKING:
    from gpusleuth.schemas.verdict import Verdict

_POLL_SECONDS = 1.0
_LONGEST_NOTE, _MOST_ASKED = 2000, 1000

verdicts = typer.Typer(invoke_without_command=True, subcommand_metavar="[mark ID right|wrong]")


def _print_as_they_come(turns: Iterator[list["Verdict"]], as_json: bool) -> None:
    import msgspec

    from gpusleuth.report.terminal import News

    news = News(sys.stdout)
    with suppress(KeyboardInterrupt):
        for revised in turns:
            for verdict in revised if as_json else ():
                print(json.dumps(msgspec.to_builtins(verdict)))
            news.tell([] if as_json else revised)
            sys.stdout.flush()
            time.sleep(_POLL_SECONDS)


@verdicts.callback()
def _list(
    context: typer.Context,
    job: Annotated[str | None, typer.Option(metavar="ID", help="Only this job's.")] = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only those that blame this node.")
    ] = None,
    pattern: Annotated[str | None, typer.Option(metavar="ID", help="Only this pattern.")] = None,
    since: Since = None,
    until: Until = None,
    limit: Annotated[
        int, typer.Option(min=1, max=100_000, metavar="N", help="At most this many.")
    ] = 20,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing news. JSON is one a line.")
    ] = False,
    as_json: AsJson = False,
    store: StoreLocation = None,
    config: ConfigFile = None,
) -> None:
    """List the stored verdicts, newest incident first."""
    require_server_extra("verdicts")
    if context.invoked_subcommand:
        context.obj = store, config
        return
    from gpusleuth.config import load_config
    from gpusleuth.report.document import print_document
    from gpusleuth.report.terminal import print_verdicts
    from gpusleuth.sql.reader import Wanted, open_reader

    wanted = Wanted(job, node, pattern, *period_ms(since, until))
    reader = open_reader(load_config(config, {"store.location": store}).store)
    if follow:
        _print_as_they_come(reader.follow(wanted, limit), as_json)
        return
    found = reader.matching(wanted, limit + 1)
    if as_json:
        print_document(found[:limit])
    elif found:
        print_verdicts(found[:limit])
        incidents = {
            each.id: each.caused_by or each.id for each in found[: min(limit, _MOST_ASKED)]
        }
        wrong = {
            row["id"] for row in reader.named("marked_wrong", {"incidents": [*incidents.values()]})
        }
        if ids := [id for id, incident in incidents.items() if incident in wrong]:
            print(printable(f"Marked wrong, so do not act on them: {', '.join(ids)}"))
    else:
        given = {"for job": job, "on node": node, "of": pattern, "since": since, "until": until}
        scope = "".join(f" {what} {name}" for what, name in given.items() if name is not None)
        print(printable(f"No verdicts{scope}."))
    if len(found) > limit:
        say(f"there are more than these {limit}; raise --limit")


@verdicts.command()
def mark(
    context: typer.Context,
    id: Annotated[str, typer.Argument(metavar="ID", help="A verdict's id, or its start.")],
    judgement: Annotated[Literal["right", "wrong"], typer.Argument(metavar="right|wrong")],
    note: Annotated[str, typer.Option(metavar="TEXT", help="What it really was.")] = "",
    store: StoreLocation = None,
    config: ConfigFile = None,
) -> None:
    """Record whether a verdict was right. A wrong one no longer counts against its machine."""
    from gpusleuth.config import load_config
    from gpusleuth.sql.reader import open_reader
    from gpusleuth.sql.requests import Mark

    if len(note) > _LONGEST_NOTE:
        raise UserError(f"a note may have at most {_LONGEST_NOTE} characters")
    outer_store, outer_config = context.obj
    settings = load_config(config or outer_config, {"store.location": store or outer_store})
    reader = open_reader(settings.store)
    verdict = reader.verdict(id)
    reader.write(Mark(verdict.cluster, verdict.id, judgement, note, current_user()))
    told = f"Marked {verdict.id} {judgement}."
    for row in reader.named("precision", {"cluster": verdict.cluster, "pattern": verdict.pattern}):
        told += f" {verdict.pattern} was right in {row['marked_right']} of {row['marked']} marked."
    print(printable(told))
