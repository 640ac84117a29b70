"""Weighs new verdicts against the store's memory, which outlasts the engine's and knows marks."""

import logging
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpusleuth.detectors.hardware.repeats import incidents_up_to, raised
from gpusleuth.schemas.notation import unix_ms
from gpusleuth.schemas.verdict import Verdict
from gpusleuth.sql.errors import QueryError
from gpusleuth.sql.history import Record, records_of
from gpusleuth.sql.reader import Reader

log = logging.getLogger(__name__)


def _counts(record: Record, at_ms: int) -> tuple[int, int, str]:
    offences = [blame for blame in record.blames if blame.is_offence and not blame.replayed]
    on_device = [blame.time_ms for blame in offences if (blame.device or "") == record.device]
    on_node = [blame.time_ms for blame in offences if blame.node == record.node]
    return incidents_up_to(at_ms, on_device), incidents_up_to(at_ms, on_node), record.node


def _escalated(verdict: Verdict, records: Iterable[Record]) -> Verdict:
    at_ms = unix_ms(verdict.started_at) if verdict.started_at else 0
    on_device, on_node, node = max((_counts(r, at_ms) for r in records), default=(1, 1, ""))
    action = raised(verdict.action, node, on_device, on_node)
    # The engine keeps the original, and must not see a change.
    return verdict if action is verdict.action else replace(verdict, action=action)


def escalate(reader: Reader, verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Raises StoreUnavailableError in an outage. A query that fails holds no verdict back."""
    results = list(verdicts)
    draining = [i for i, each in enumerate(verdicts) if each.action.drain and not each.replayed]
    for cluster in {verdicts[index].cluster for index in draining}:
        own = [index for index in draining if verdicts[index].cluster == cluster]
        try:
            records = records_of(reader, [verdicts[index] for index in own])
        except QueryError as error:
            log.warning("cannot look for repeat offenders: %s", error)
            continue
        for index, found in zip(own, records, strict=True):
            results[index] = _escalated(verdicts[index], found)
    return results
