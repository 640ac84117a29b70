"""Moves audit entries to the table `actions`. They wait in Kafka while the store is down."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import islice

import msgspec

from gpusleuth.act.errands import Backoff, Steps, calling
from gpusleuth.act.memory import Memory
from gpusleuth.act.records import Entry
from gpusleuth.schemas.errors import UserError
from gpusleuth.sql.requests import Audit

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 500
_PAUSE_S = 1.0


class Auditor:
    def __init__(self, store: Callable[[Audit], None], memory: Memory, cluster: str) -> None:
        self._store, self._memory, self._cluster = store, memory, cluster
        self.backoff = Backoff(memory.now_ms)

    def steps(self) -> Steps[None]:
        while True:
            if self.backoff.is_resting or not self._memory.all(Entry):
                yield None
                continue
            entries = dict(islice(self._memory.all(Entry).items(), _MOST_AT_ONCE))
            rows = [self._row(id, entry) for id, entry in entries.items()]
            try:
                yield from calling(partial(self._store, Audit(rows)))
            except UserError as error:
                if self.backoff.problem is None:
                    log.warning("%s; audit entries wait meanwhile", error)
                self.backoff.note_failure(error)
            else:
                self.backoff.note_success(_PAUSE_S)
                for id in entries:
                    self._memory.drop(Entry, id)

    def _row(self, id: str, entry: Entry) -> dict[str, str | int]:
        row = msgspec.structs.asdict(entry)
        return row | {"id": id, "cluster": self._cluster, "done_by": row.pop("by")}
