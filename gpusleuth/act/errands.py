"""Work that waits for a service, without holding up the rest or sharing state between threads.

An errand is a generator. Its own code runs on the main thread, and each call that it yields runs
on another, once all that it has changed is saved. So nothing is done before it is recorded.
"""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

ResultT = TypeVar("ResultT")
# Yielding None passes the turn.
Steps = Generator[Callable[[], Any] | None, Any, ResultT]
Launcher = Callable[[Callable[[], None]], None]

_LONGEST_PAUSE_S = 60


def calling(call: Callable[[], ResultT]) -> Steps[ResultT]:
    result: ResultT = yield call
    return result


def on_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


class Errand:
    def __init__(self, steps: Steps[None]) -> None:
        self._steps = steps
        self._due: Callable[[], Any] | None = None
        self._running: Future[Any] | None = None

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    def advance(self) -> None:
        running = self._running
        if running is None:
            self._due = self._due or next(self._steps)
        elif running.done():
            self._running, error = None, running.exception()
            self._due = self._steps.throw(error) if error else self._steps.send(running.result())

    def launch(self, launcher: Launcher) -> None:
        if (call := self._due) is None:
            return
        running: Future[Any] = Future()
        self._due, self._running = None, running

        def work() -> None:
            try:
                running.set_result(call())
            except Exception as error:
                running.set_exception(error)

        launcher(work)


class Backoff:
    """When a service may next be asked, and what is wrong with it."""

    def __init__(self, now_ms: Callable[[], int]) -> None:
        self._now_ms = now_ms
        self._failures = self._until_ms = 0
        self.problem: str | None = None

    @property
    def is_resting(self) -> bool:
        return self._now_ms() < self._until_ms

    def note_success(self, pause_s: float = 0) -> None:
        self._failures, self.problem = 0, None
        self._until_ms = self._now_ms() + round(1000 * pause_s)

    def note_failure(self, problem: object, least_s: float = 0) -> None:
        pause_s = max(min(2**self._failures, _LONGEST_PAUSE_S), least_s)
        self._failures, self.problem = self._failures + 1, str(problem)
        self._until_ms = self._now_ms() + round(1000 * pause_s)
