"""The records of one cluster, and which of them have changed since they were saved."""

import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gpusleuth.act.records import Breaker, Entry, Record, Silence
from gpusleuth.act.settings import is_among
from gpusleuth.report.text import printable

log = logging.getLogger(__name__)

RecordT = TypeVar("RecordT", bound=Record)
Key = tuple[type[Record], str]

_LONGEST_DETAIL = 1000


class Memory:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._records: dict[type, dict[str, Any]] = defaultdict(dict)
        self.unsaved: dict[Key, Record | None] = {}
        self.changes: Counter[type[Record]] = Counter()
        self.audited: Counter[tuple[str, str]] = Counter()

    def now_ms(self) -> int:
        return round(self._clock() * 1000)

    def all(self, kind: type[RecordT]) -> Mapping[str, RecordT]:
        return self._records[kind]

    def put(self, key: str, record: Record) -> None:
        self.restore(type(record), key, record)
        self.unsaved[type(record), key] = record

    def drop(self, kind: type[Record], key: str) -> None:
        self.restore(kind, key, None)
        self.unsaved[kind, key] = None

    def restore(self, kind: type[Record], key: str, record: Record | None) -> None:
        if record is None:
            self._records[kind].pop(key, None)
        else:
            self._records[kind][key] = record
        self.changes[kind] += 1

    def audit(self, **fields: Any) -> None:
        """It is saved together with the change that it tells of."""
        fields["detail"] = printable(fields.get("detail", ""))[:_LONGEST_DETAIL]
        entry = Entry(time_ms=self.now_ms(), **fields)
        self.put(f"{time.time_ns():016x}{secrets.token_hex(4)}", entry)
        self.audited[entry.kind, entry.outcome] += 1
        is_trouble = entry.outcome in ("failed", "tripped", "unreadable")
        words = (entry.kind, entry.outcome, entry.target, entry.incident)
        said = ": ".join(filter(None, (" ".join(filter(None, words)), entry.detail)))
        log.log(logging.WARNING if is_trouble else logging.INFO, "%s", printable(said))

    @property
    def breaker(self) -> Breaker:
        return self.all(Breaker).get("", Breaker())

    def silences(self) -> dict[str, Silence]:
        now_ms = self.now_ms()
        return {key: each for key, each in self.all(Silence).items() if each.until_ms > now_ms}

    def is_silenced(self, node: str) -> bool:
        return any(is_among(node, silence.nodes) for silence in self.silences().values())
