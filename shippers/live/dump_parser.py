"""Parses dumps away from the shipper: each in its own process, with no rights and under limits.

The shipper starts this module with the open files. It imports everything, then forks for each
dump, since a process that has given up root may be unable to read Python's own files.
"""

import codecs
import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from gpusleuth.schemas.batch import Block, Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.errors import UserError
from gpusleuth.shippers.live.safe_open import NOBODY
from gpusleuth.shippers.packing import pack
from gpusleuth.shippers.readers.flight_recorder import MAX_DUMP_BYTES, read_dump

MAX_MEMORY_BYTES = 2 << 30
MAX_SECONDS = 30
_MAX_ANSWER_BYTES = 4 << 20
# Dumps that have not been begun by then wait for the next tick, so that the first ones go out.
_BEGIN_WITHIN_S = 2.0
_PR_SET_NO_NEW_PRIVS = 38


class Request(NamedTuple):
    descriptor: int
    shared: Row


def parse_dumps(requests: Sequence[Request]) -> list[Chunk | str]:
    """For the first of the requests, or more: its chunk, or why it cannot be read."""
    finished = subprocess.run(
        # -P keeps the working folder, which may be a job's, off the module path.
        [sys.executable, "-P", "-m", __name__, str(MAX_MEMORY_BYTES), str(MAX_SECONDS)],
        input=json.dumps(requests).encode(),
        capture_output=True,
        pass_fds=[request.descriptor for request in requests],
        start_new_session=True,
    )
    if not finished.stdout:
        said = finished.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(f"the dump parser does not start: {said}")
    return list(map(_understood, finished.stdout.splitlines(), requests))


def _understood(answer: bytes, request: Request) -> Chunk | str:
    """The child has read a stranger's bytes, so it gets no say in whose rows these are."""
    try:
        parsed = msgspec.json.decode(answer, type=dict[str, dict[str, list[object]]] | str)
    except ValueError:
        return "its parser gave no answer"
    if isinstance(parsed, str):
        return parsed
    identity = {"source", "source_id", "node", "job", "attempt", "rank"}
    shared = {name: value for name, value in request.shared.items() if name in identity}
    chunk = [
        Block(name, {key: parsed[name][key] for key in parsed[name].keys() - identity}, shared)
        for name in ("dumps", "progress", "operations")
        if name in parsed
    ]
    try:
        list(pack([chunk]))
    except Exception as error:  # here, rather than where it would stop the whole batch
        return f"it holds a value that no record can: {error}"
    return chunk


def confine(max_bytes: int, max_seconds: int) -> None:
    """Gives up root, new privileges, new files and new processes, for good."""
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    memory = max_bytes if inherited == resource.RLIM_INFINITY else min(inherited, max_bytes)
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (max_seconds + 1, max_seconds + 1))
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_CORE):
        resource.setrlimit(limit, (0, 0))
    signal.alarm(max_seconds)


def _parse_confined(shared: Row, max_bytes: int, max_seconds: int) -> object:
    try:
        confine(max_bytes, max_seconds)
        with os.fdopen(0, "rb") as file:
            content = file.read(min(os.fstat(0).st_size, MAX_DUMP_BYTES + 1))
        return {block.signal: block.columns for block in read_dump(content, shared)}
    except UserError as error:
        return str(error)
    except MemoryError:
        return f"parsing it takes more than {max_bytes >> 20} MiB"
    except Exception as error:
        return f"its parser failed: {type(error).__name__}: {error}"


def _answer(request: Request, max_bytes: int, max_seconds: int) -> bytes:
    readable, writable = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.dup2(request.descriptor, 0)
            os.dup2(writable, 1)
            os.closerange(2, _highest_descriptor() + 1)  # the other jobs' dumps
            answer = _parse_confined(request.shared, max_bytes, max_seconds)
            sys.stdout.buffer.write(msgspec.json.encode(answer))
            sys.stdout.flush()
        finally:
            os._exit(0)
    os.close(writable)
    with os.fdopen(readable, "rb") as pipe:
        line = pipe.readline(_MAX_ANSWER_BYTES).rstrip()
    if ending := os.WTERMSIG(os.waitpid(child, 0)[1]):
        too_slow = f"parsing it takes more than {max_seconds} s"
        died = f"its parser died: {signal.strsignal(ending)}"
        return msgspec.json.encode(too_slow if ending == signal.SIGALRM else died)
    return line.replace(b"\r", b"")


def _highest_descriptor() -> int:
    return max(map(int, os.listdir("/proc/self/fd")))  # noqa: PTH208


def _main() -> None:
    max_bytes, max_seconds = map(int, sys.argv[1:])
    for encoding in ("8-sig", "16", "16-le", "16-be", "32", "32-le", "32-be"):
        codecs.lookup(f"utf-{encoding}")  # each is a module, imported on first use
    deadline = time.monotonic() + _BEGIN_WITHIN_S
    for request in json.load(sys.stdin):
        sys.stdout.buffer.write(_answer(Request(*request), max_bytes, max_seconds) + b"\n")
        sys.stdout.flush()
        if time.monotonic() > deadline:
            break


if __name__ == "__main__":
    _main()
