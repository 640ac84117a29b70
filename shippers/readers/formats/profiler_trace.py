"""A PyTorch profiler's Chrome trace, as each step's time in all, at work and in collectives."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise

import msgspec

from gpusleuth.schemas.batch import Block, Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.notation import MAX_RANKS
from gpusleuth.shippers.hostlist import HOST_NAME
from gpusleuth.shippers.readers.file import SavedFile
from gpusleuth.shippers.readers.interface import Format

MAX_TRACE_BYTES = 512 << 20
_START = re.compile(rb'\s*\{\s*"(?:schemaVersion|deviceProperties|distributedInfo|traceEvents)"')
_OF_PYTORCH = re.compile(rb'"(?:deviceProperties|distributedInfo|ProfilerStep#\d+|cpu_op)"')
_STEP = re.compile(r"ProfilerStep#(\d{1,15})")
_COLLECTIVE_KERNEL = re.compile(r"(?:void )?(?:[nr]ccl|msccl)", re.IGNORECASE)
_LATEST_US = 4e15

# From and to, in microseconds.
_Span = tuple[float, float]


class _Event(msgspec.Struct, gc=False):
    name: str = ""
    cat: str = ""
    ts: float = 0
    dur: float = 0


class _Distributed(msgspec.Struct):
    rank: int | None = None


class _Trace(msgspec.Struct, rename="camel"):
    trace_events: list[_Event]
    distributed_info: _Distributed | None = None
    host: str | None = msgspec.field(name="host_name", default=None)


def recognise(file: SavedFile) -> Format | None:
    fits = _START.match(file.head) and _OF_PYTORCH.search(file.head)
    return Format("profiler-trace", "job") if fits else None


def _parse(file: SavedFile) -> _Trace:
    if len(content := file.content(MAX_TRACE_BYTES + 1)) > MAX_TRACE_BYTES:
        raise UserError(f"a trace over {MAX_TRACE_BYTES >> 20} MiB: record it without stacks")
    try:
        return msgspec.json.decode(content, type=_Trace, strict=False)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise UserError(f"a damaged or cut-off profiler trace ({str(error)[:200]})") from error


def _steps(events: list[_Event]) -> dict[int, _Span]:
    """As the CPU saw them, or else from one optimizer step's end to the next."""
    on_cpu = [event for event in events if event.cat != "gpu_user_annotation"]
    marks = ((_STEP.fullmatch(event.name), event) for event in on_cpu)
    steps = {int(mark[1]): (event.ts, event.ts + event.dur) for mark, event in marks if mark}
    ends = sorted(e.ts + e.dur for e in on_cpu if e.name.startswith("Optimizer.step#"))
    return steps or dict(enumerate(pairwise(ends)))


class _Cover:
    """The time that some events take up, with overlaps counted once."""

    def __init__(self, events: Iterable[_Event]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        self._before: list[float] = []
        total = 0.0
        for start, end in sorted((event.ts, event.ts + event.dur) for event in events):
            start = max(start, self._ends[-1]) if self._ends else start
            if end > start:
                self._starts.append(start)
                self._ends.append(end)
                self._before.append(total)
                total += end - start

    def _until(self, time: float) -> float:
        if (last := bisect_right(self._starts, time) - 1) < 0:
            return 0
        return self._before[last] + min(time, self._ends[last]) - self._starts[last]

    def within(self, span: _Span) -> float:
        return self._until(span[1]) - self._until(span[0])


def _times(events: list[_Event]) -> Iterator[tuple[int, str, float, float]]:
    kernels = [event for event in events if event.cat.lower() == "kernel"]
    on_gpu = [event for event in kernels if not _COLLECTIVE_KERNEL.match(event.name)]
    working = _Cover(on_gpu)
    # Gloo's ranges last until the collective ends. NCCL's end once it is queued.
    occupied = _Cover([*kernels, *(event for event in events if event.name.startswith("gloo:"))])
    for step, span in sorted(_steps(events).items()):
        yield step, "step", span[0], span[1] - span[0]
        # A collective that runs behind other kernels holds nothing up.
        yield step, "wait", span[0], max(occupied.within(span) - working.within(span), 0)
        if on_gpu:
            yield step, "compute", span[0], working.within(span)


def read(file: SavedFile, format: Format, shared: Row) -> Iterator[Chunk]:
    trace = _parse(file)
    stated = trace.distributed_info.rank if trace.distributed_info else None
    rank = shared.get("rank") if stated is None else stated
    if rank is None or not 0 <= rank < MAX_RANKS:
        raise UserError("a trace with no rank in its distributedInfo or its name")
    events = [e for e in trace.trace_events if e.dur > 0 and 0 <= e.ts < _LATEST_US - e.dur]
    rows = [
        {
            "position": position,
            "step": step,
            "name": name,
            "start_ns": round(start * 1000),
            "duration_ns": round(length * 1000),
        }
        for position, (step, name, start, length) in enumerate(_times(events), 1)
    ]
    if not rows:
        raise UserError("a trace with no steps: give the profiler a schedule, and call its step()")
    node = trace.host if HOST_NAME.fullmatch(trace.host or "") else None
    yield [Block.of_rows("ranges", rows, shared | {"rank": rank, "node": node})]
