"""What is remembered of each process on a node: a few seconds in full, and a thin baseline."""

from typing import NamedTuple

import msgspec

from gpusleuth.schemas.verdict import Confidence

WINDOW_MS = 5000
NS_A_MS = 1_000_000
WAITS = ("sync", "nccl")
LAUNCHES = ("launch", "graph_launch")


class Tick(msgspec.Struct, array_like=True, gc=False):
    """One row of `cuda_calls`."""

    time_ms: int
    interval_ms: int
    count: int
    total_ns: int
    bytes: int
    estimated: bool
    in_flight_ns: int
    usual_bucket: int | None
    # Since the row before, so that a rare call has a low rate.
    span_ms: int = 0
    # What the host did to the thread meanwhile. Filled in when the tick joins the baseline.
    lost: float = 0
    retransmitted: bool = False
    # Its bytes are in the account of the process's memory.
    is_counted: bool = False


class Series(msgspec.Struct, array_like=True):
    """One thread's calls of one function."""

    tid: int
    function: str
    family: str
    direction: str | None
    last_ms: int = 0
    recent: list[Tick] = []
    past: list[Tick] = []
    unseen_ms: int = 0  # the watch's, at `last_ms`


class Delay(msgspec.Struct, array_like=True, gc=False):
    time_ms: int
    interval_ms: int
    tid: int
    kind: str
    count: int
    total_ns: int
    blamed_pid: int | None
    blamed_name: str | None

    @property
    def covered_ms(self) -> int:
        """A wait is counted when it ends, so it can be longer than its tick."""
        return max(self.interval_ms, self.total_ns // NS_A_MS)

    @property
    def share(self) -> float:
        return self.total_ns / NS_A_MS / self.covered_ms


class SlowCall(msgspec.Struct, array_like=True, gc=False):
    time_ms: int
    tid: int
    function: str
    family: str
    duration_ns: int
    run_queue: int
    throttled: int
    reclaim: int
    block_io: int
    frame: str | None


class Sample(msgspec.Struct, array_like=True, gc=False):
    """One stack of one thread."""

    time_ms: int
    tid: int
    frame: str
    is_loading: bool


class Hold(msgspec.Struct, array_like=True, gc=False):
    """One row of `gpu_processes`."""

    time_ms: int
    gpu: str
    gpu_index: int | None
    memory_bytes: float | None
    utilization_pct: float | None


class Rival(msgspec.Struct):
    """Another job's process that works on the same GPU."""

    pid: int
    name: str | None
    hold: Hold
    since_ms: int


class Growth(msgspec.Struct):
    """GPU memory held, as (time, bytes) at its changes, once for each time scale."""

    level: int = 0
    scales: list[list[tuple[int, int]]] = []
    fell_from: int = 0
    peak: int = 0
    leaking_scale: int | None = None
    loaded_ms: int = 0  # when it last grew, steadily or by much, for no work


class Link(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A cause and its effect, as one rule sees them at one moment."""

    pattern: str
    since_ms: int
    tid: int | None = None
    # Reads on from the process's name.
    cause: str
    source: str = "probes"
    effect: str
    confidence: Confidence = "high"
    # The share of its time or its speed that the thread lost.
    cost: float = 0
    # Nothing shows that the process ever ran better.
    is_habit: bool = False
    # The families of the calls whose native frames show the place; empty for any.
    families: tuple[str, ...] = ()
    gpu_index: int | None = None
    frame: str | None = None
    is_python: bool = False


class Place(NamedTuple):
    node: str | None
    job: str | None
    attempt: int | None
    rank: int | None


class Chain(msgspec.Struct):
    link: Link
    place: Place
    since_ms: int
    told_ms: int
    seen_ms: int


class Process(msgspec.Struct, omit_defaults=True):
    pid: int
    place: Place
    first_ms: int
    last_ms: int = 0
    name: str | None = None
    started_ms: int | None = None
    ended_ms: int | None = None
    # The last call and the last delay that may be part of a chain. Without one, no rule is tried.
    notable_ms: int = 0
    delayed_ms: int = 0
    unseen_ms: int = 0
    calls: dict[str, Series] = {}
    delays: list[Delay] = []
    slow: list[SlowCall] = []
    samples: list[Sample] = []
    holds: list[Hold] = []
    rival: Rival | None = None
    # By GPU, and under "" as its own calls add up.
    memory: dict[str, Growth] = {}
    chains: dict[str, Chain] = {}


class Watch(msgspec.Struct):
    """One sender's processes."""

    processes: dict[int, Process] = {}
    # On the sender's clock.
    judged_ms: int = 0
    calm_ticks: int = 0
    held_bytes: float = 0
    ticked_ms: int = 0
    # The length of all the ticks that were passed over, in which no row means nothing.
    unseen_ms: int = 0
    # Those whose sampled calls have been filed since the last tick that was judged.
    sampled_threads: list[int] = []
