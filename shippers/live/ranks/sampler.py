"""Collects the stacks and Flight Recorder dumps of stalled ranks, away from the tick."""

import os
import re
import resource
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from queue import Full, Queue, SimpleQueue
from typing import NamedTuple

from gpusleuth.schemas.batch import Block, Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.notation import source_id
from gpusleuth.shippers.live.dump_parser import Request, parse_dumps
from gpusleuth.shippers.live.ranks.page import Page
from gpusleuth.shippers.live.source import Health, now_ms
from gpusleuth.shippers.readers.formats.py_spy import json_stacks

PY_SPY, DUMPS = "py-spy", "flight-recorder"
_PY_SPY_S = 10
_PY_SPY_LIMITS = {resource.RLIMIT_FSIZE: 8 << 20, resource.RLIMIT_AS: 4 << 30}
_MAX_THREADS = 64
_ANSWER_WITHIN_S = 2.0
_STACKS_AT_A_TIME = 4
_MAX_WAITING = 1024
_HOOKS_THREAD = re.compile(r"(?:_Publisher\.)?run \(.*sitecustomize\.py:")


class Target(NamedTuple):
    shared: Row  # node, job, attempt, rank and pid
    page: Page | None


class _Outcome(NamedTuple):
    subject: str
    problem: str | None = None
    state: str = "failing"


def _py_spy() -> str | None:
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    return shutil.which(PY_SPY, path=os.pathsep.join(folders))


def _run_py_spy(program: str, pid: int) -> list[Row]:
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    with os.fdopen(os.memfd_create(PY_SPY), "r+b") as output:
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            command, stdin=quiet, stdout=output, stderr=quiet, start_new_session=True
        ) as child:
            with suppress(OSError, subprocess.TimeoutExpired):
                for limit, most in _PY_SPY_LIMITS.items():
                    resource.prlimit(child.pid, limit, (most, most))
                child.wait(_PY_SPY_S)
            child.kill()
        output.seek(0)
        try:
            return json_stacks(output.read().decode(errors="replace"))
        except UserError:
            return []


def _is_the_jobs(thread: Row) -> bool:
    outermost = thread["frames"].rpartition("\n")[2]
    return bool(outermost) and not _HOOKS_THREAD.match(outermost)


class Sampler:
    def __init__(self) -> None:
        self._results: SimpleQueue[Chunk | _Outcome] = SimpleQueue()
        self._stacks = self._workers(PY_SPY, _STACKS_AT_A_TIME)
        self._dumps = self._workers(DUMPS, 1)

    def sample(self, targets: Sequence[Target]) -> None:
        with suppress(Full):
            self._dumps.put_nowait(partial(self._collect_dumps, targets))
            for target in targets:
                self._stacks.put_nowait(partial(self._collect_stacks, target.shared))

    def take(self, health: Health) -> Iterator[Chunk]:
        """What has been collected since the last call. How that went is told to `health`."""
        while not self._results.empty():
            result = self._results.get()
            if not isinstance(result, _Outcome):
                yield result
            elif result.problem:
                health.trouble(result.subject, result.problem, state=result.state)
            else:
                health.fine(result.subject)

    def _workers(self, subject: str, count: int) -> Queue[Callable[[], None]]:
        tasks: Queue[Callable[[], None]] = Queue(_MAX_WAITING)

        def serve() -> None:
            while True:
                try:
                    tasks.get()()
                except Exception as error:  # the next stall must still be sampled
                    self._results.put(_Outcome(subject, f"{type(error).__name__}: {error}"))

        for _ in range(count):
            threading.Thread(target=serve, name=subject, daemon=True).start()
        return tasks

    def _collect_stacks(self, shared: Row) -> None:
        if (program := _py_spy()) is None:
            self._results.put(_Outcome(PY_SPY, "it is not installed, so no stacks", "missing"))
            return
        # Without a pause, a read can catch the interpreter between two frames.
        threads = _run_py_spy(program, shared["pid"]) or _run_py_spy(program, shared["pid"])
        threads = sorted(filter(_is_the_jobs, threads), key=lambda t: t["thread"] != "MainThread")
        if not threads:
            if Path(f"/proc/{shared['pid']}/exe").exists():
                problem = "it cannot read a rank; it needs CAP_SYS_PTRACE and a Python it knows"
                self._results.put(_Outcome(PY_SPY, problem))
            return
        known = {"source": PY_SPY, "time_ms": now_ms()} | shared
        if threads[0]["thread"] == "MainThread":  # py-spy gives no id, or a container's own
            threads[0]["tid"] = shared["pid"]
        first = time.time_ns() // 1000
        rows = [
            thread | known | {"position": first + index}
            for index, thread in enumerate(threads[:_MAX_THREADS])
        ]
        self._results.put([Block.of_rows("stacks", rows)])
        self._results.put(_Outcome(PY_SPY))

    def _collect_dumps(self, targets: Sequence[Target]) -> None:
        """A rank that is stopped, or holds the GIL, gives none."""
        asked = [(shared, page, page.ask_for_dump()) for shared, page in targets if page]
        deadline = time.monotonic() + _ANSWER_WITHIN_S
        with ExitStack() as files:
            requests = []
            for shared, page, request in asked:
                while (content := page.dump(request)) is None and time.monotonic() < deadline:
                    time.sleep(0.05)
                if content:
                    copy = files.enter_context(os.fdopen(os.memfd_create(DUMPS), "r+b"))
                    copy.write(content)
                    copy.seek(0)
                    source = f"{DUMPS}/rank {shared['rank']}"
                    named = {"source": source, "source_id": source_id(shared, request)}
                    requests.append(Request(copy.fileno(), shared | named))
            answers: list[Chunk | str] = []
            while len(answers) < len(requests):
                answers += parse_dumps(requests[len(answers) :])
        # Together, so that no rank seems to have left none.
        for answer in answers:
            if not isinstance(answer, str):
                self._results.put(answer)
        problems = [answer for answer in answers if isinstance(answer, str)]
        self._results.put(_Outcome(DUMPS, problems[0][:200] if problems else None))
