"""What of a batch is worth keeping when not all of it can be."""

import re
from collections.abc import Iterator
from enum import IntEnum

from gpusleuth.shippers.batches import Batch
from gpusleuth.shippers.packing import Encoded, encode, message


class Tier(IntEnum):
    """Each holds all that the later ones do. The earlier are given up first."""

    ALL = 0
    ERRORS = 1
    MACHINE = 2  # apart, so that a job's flood of errors cannot push out the kernel's


_EVENTS = {
    "device_events": Tier.MACHINE,
    "process_events": Tier.MACHINE,
    "scheduler_events": Tier.MACHINE,
    "source_statuses": Tier.MACHINE,
    "stacks": Tier.ERRORS,
}
# Wide on purpose: what a line means is the worker's to say. Indented lines are tracebacks.
_ALARMING = re.compile(
    r"err|exception|traceback|fail|fatal|panic|warn|crit|abort|assert|kill|fault|signal|sig[a-z]{3}"
    r"|time[d ]*out|watchdog|oom|out of|\bnan\b|\binf\b|xid|cancel|preempt|evict|exit|terminat"
    r"|cannot|can't|could not|unable|denied|refused|reset|no space|stale|mismatch|corrupt|invalid"
    r"|checkpoint|\bsav(?:ed|ing)|ncclcomminit"  # no alarms, but an alarm is read by them
    r"|hang|hung|stall|stuck|down\b|lost|exceed|not respond|^(?:\[\w+\]:)?\s\s|^[ewf]\d{4} "
)


def _tier_of_line(channel: str, text: str) -> Tier:
    if channel == "kernel":
        return Tier.MACHINE
    if not _ALARMING.search(text.lower()):
        return Tier.ALL
    return Tier.ERRORS if channel == "job" else Tier.MACHINE


def _graded(part: Encoded, dumps: set[int]) -> Iterator[tuple[Tier, Encoded]]:
    """The part as each tier after the first holds it."""
    block = part.block
    if block.signal != "logs":
        of_a_dump = block.shared.get("source_id") in dumps
        highest = Tier.ERRORS if of_a_dump else _EVENTS.get(block.signal, Tier.ALL)
        yield from ((tier, part) for tier in Tier if Tier.ALL < tier <= highest)
        return
    grades = list(map(_tier_of_line, block.column("channel"), block.column("text")))
    for tier in (Tier.ERRORS, Tier.MACHINE):
        if kept := [index for index, grade in enumerate(grades) if grade >= tier]:
            yield tier, encode(block.picked(kept))


def versions(batch: Batch) -> dict[Tier, tuple[int, bytes]]:
    """The count of rows and the message, for each tier that holds anything of the batch."""
    blocks = [part.block for part in batch.parts if part.signal == "dumps"]
    dumps = {source for block in blocks for source in block.column("source_id") if source}
    kept: dict[Tier, list[Encoded]] = {tier: [] for tier in Tier if tier and batch.header.final}
    for part in batch.parts:
        for tier, piece in _graded(part, dumps):
            kept.setdefault(tier, []).append(piece)
    return {Tier.ALL: (sum(part.rows for part in batch.parts), batch.parcel.value)} | {
        tier: (sum(part.rows for part in parts), message(batch.header, parts))
        for tier, parts in kept.items()
    }
