"""What every live source looks like to the loop that sends."""

import logging
import time
from abc import ABC, abstractmethod
from itertools import count

from gpusleuth.schemas.batch import Block, Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.notation import source_id

log = logging.getLogger(__name__)

# What one source hands over in a tick, so that a flood costs bounded memory and CPU.
MAX_TICK_BYTES = 2 << 20
MAX_TICK_LINES = 20_000
MAX_TROUBLES = 100


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Health:
    """Turns each change in the state of a feed or file into one status row and one log line."""

    def __init__(self, node: str, subject: str | None = None) -> None:
        """The first changes state how `subject` is, so that an earlier run's trouble ends."""
        self._node = node
        self._unstated = subject
        self._troubles: dict[str, str] = {}
        self._rows: list[Row] = []
        self._position = 0
        self._missing: set[str] = set()
        self.dropped = 0

    @property
    def state(self) -> str:
        """The worst of its subjects'. Any thread may ask."""
        troubles = set(self._troubles)
        return "ok" if not troubles else "missing" if troubles <= self._missing else "failing"

    def trouble(self, subject: str, problem: str, *, state: str = "failing") -> None:
        known = self._troubles.get(subject)
        if problem != known and (known or len(self._troubles) < MAX_TROUBLES):
            self._troubles[subject] = problem
            (self._missing.add if state == "missing" else self._missing.discard)(subject)
            self.remark(subject, problem, state=state)

    def remark(self, subject: str, problem: str, *, state: str = "ok") -> None:
        # A job chooses its files' names, so they may hold line breaks and escapes.
        log.warning("%s", repr(f"{subject}: {problem}")[1:-1])
        self._add(subject, state, problem)

    def fine(self, subject: str) -> None:
        if self._troubles.pop(subject, None):
            self._missing.discard(subject)
            log.info("%s: fine now", repr(subject)[1:-1])
            self._add(subject, "ok")

    def only(self, problems: dict[str, str], *, missing: str | None = None) -> None:
        """These are now all the troubles there are. The subject `missing` is just not there."""
        for subject in self._troubles.keys() - problems.keys():
            self.fine(subject)
        for subject, problem in problems.items():
            self.trouble(subject, problem, state="missing" if subject == missing else "failing")

    def lost(self, subject: str, problem: str, dropped: int) -> None:
        """The source works, but `dropped` records have been lost so far."""
        log.warning("%s: %s; %d lost so far", subject, problem, dropped)
        self._add(subject, "ok", problem, dropped)
        self.dropped = dropped

    def changes(self) -> list[Chunk]:
        if self._unstated and self._unstated not in self._troubles:
            self._add(self._unstated, "ok")
        self._unstated = None
        rows, self._rows = self._rows, []
        return [[Block.of_rows("source_statuses", rows, {"node": self._node})]] if rows else []

    def _add(self, subject: str, state: str, problem: str | None = None, dropped: int = 0) -> None:
        self._position = max(self._position + 1, time.time_ns() // 1000)
        self._rows.append(
            {
                "source": subject,
                "source_id": source_id("status", self._node, subject),
                "position": self._position,
                "time_ms": now_ms(),
                "state": state,
                "problem": problem,
                "dropped": dropped,
            }
        )


class Source(ABC):
    """A source is read once a tick, on a thread of its own. Its constructor must not block."""

    def __init__(self, name: str, node: str, *, subject: str) -> None:
        """`name` is the key of its saved position, and `subject` its name in status rows."""
        self.name = name
        self.node = node
        self.health = Health(node, subject)
        # Rises with each source_id that only its position remembers, which then must be durable.
        self.ids_given = 0
        self.backlog_bytes = 0

    @abstractmethod
    def read(self) -> list[Chunk]:
        """What is new. It may block. It is not called again until what it returned is safe."""

    def describe(self) -> str:
        """For `gpusleuth check`, after a read: what was found, and in which mode it is read."""
        return ""

    def position(self, *, delivered: bool) -> object:
        """Where a later run goes on, in JSON's types, if the last `read` was or wasn't delivered.

        The undelivered position is saved before the records leave, so it can hold whatever makes
        a repeat after a crash identical.
        """
        return None

    def wind_down(self) -> None:  # noqa: B027 - only a source that is sent to has to know
        """The next `read` is the last, so nothing more may be accepted."""

    def close(self) -> None:  # noqa: B027 - most sources hold nothing that outlives the process
        """Called from another thread, perhaps while `read` is blocked."""


class Stamper:
    """Makes rows into a chunk, with what every live row carries."""

    def __init__(self, signal: str, source: str, node: str) -> None:
        self._signal, self._shared = signal, {"source": source, "node": node}
        self._positions = count(time.time_ns() // 1000)

    def chunks(self, rows: list[Row]) -> list[Chunk]:
        stamp = {"time_ms": now_ms()}
        placed = [stamp | row | {"position": next(self._positions)} for row in rows]
        return [[Block.of_rows(self._signal, placed, self._shared)]] if rows else []
