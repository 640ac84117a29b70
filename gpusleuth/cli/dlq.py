"""`gpusleuth dlq`"""

import json
import logging
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from gpusleuth.cli.options import AsJson, Brokers, ConfigFile, StoreLocation, require_server_extra
from gpusleuth.report.text import printable, say, utc_time

if TYPE_CHECKING:
    from gpusleuth.stream_jobs.dead_letters import DeadLetter


def dlq(
    redrive: Annotated[
        bool, typer.Option("--redrive", help="Send the listed messages through again.")
    ] = False,
    reason: Annotated[
        str, typer.Option("--reason", metavar="TEXT", help="Only those whose reason holds this.")
    ] = "",
    start: Annotated[
        int, typer.Option("--from", metavar="NUMBER", min=0, help="Skip the letters before this.")
    ] = 0,
    as_json: AsJson = False,
    config: ConfigFile = None,
    brokers: Brokers = None,
    store: StoreLocation = None,
) -> None:
    """List the messages that `stream` could not process, or send them through again.

    Re-drive once the cause is mended; doing it twice doubles nothing. The exit status is 1 if a
    message could not be sent.
    """
    require_server_extra("dlq")

    from gpusleuth.config import load_config
    from gpusleuth.stream_jobs.dead_letters import DeadLetters

    settings = load_config(config, {"kafka.brokers": brokers, "store.location": store})
    logging.getLogger().addHandler(logging.NullHandler())  # an outage ends it, with one line
    listed = left = 0
    with DeadLetters(settings.kafka, settings.store) as letters:
        for letter in letters.read(start):
            if reason not in letter.reason:
                continue
            listed += 1
            print(_as_json(letter) if as_json else _as_line(letter))
            if redrive and (obstacle := letters.redrive(letter)):
                left += 1
                problem = f"letter {letter.record.offset} is not re-driven: {obstacle}"
                say(problem)
    total = f"{listed} dead letter{'' if listed == 1 else 's'}"
    print(f"Re-drove {listed - left} of {total}." if redrive else f"{total}.", file=sys.stderr)
    raise typer.Exit(1 if left else 0)


def _key(letter: "DeadLetter") -> str:
    return (letter.record.key or b"").decode(errors="replace")


def _as_line(letter: "DeadLetter") -> str:
    time = utc_time(letter.record.timestamp_ms)
    words = (letter.record.offset, time, letter.origin, _key(letter)[:100], letter.reason)
    return printable("  ".join(" ".join(str(word).split()) for word in words))


def _as_json(letter: "DeadLetter") -> str:
    return json.dumps(
        {
            "number": letter.record.offset,
            "time": utc_time(letter.record.timestamp_ms),
            "topic": letter.origin.topic,
            "partition": letter.origin.number,
            "offset": letter.offset,
            "key": _key(letter),
            "size": letter.size,
            "reason": letter.reason,
        }
    )
