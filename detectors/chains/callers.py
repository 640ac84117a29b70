"""The one frame that tells a person where in their program a thread was held up."""

import re
from collections import Counter

from gpusleuth.detectors.chains.state import Link, Process
from gpusleuth.detectors.jobs.activity import Activity, activity_of

_LONGEST_FRAME, _MOST_FRAMES = 160, 256
_NOT_THEIRS = re.compile(r"(?:site|dist)-packages/|/lib/python\d|\(<|\((?:torch|ctypes)/")
_RUNTIME = re.compile(r"\((?:\S*/)?(?:lib(?:cuda|cudart|nccl|c|pthread|ffi)[-.]|\[)|^\[unknown\]")


def _first(frames: str, unwanted: re.Pattern[str]) -> str:
    lines = [line[-4 * _LONGEST_FRAME :] for line in frames.split("\n", _MOST_FRAMES)]
    frame = next((line for line in lines if line and not unwanted.search(line)), lines[0])
    return re.sub(r"\(\S*/([^/]+/[^/]+)$", r"(\1", frame)[:_LONGEST_FRAME]


def python_frame(frames: str) -> str:
    return _first(frames, _NOT_THEIRS)


def native_frame(frames: str) -> str:
    return _first(frames, _RUNTIME)


def is_loading(frames: str) -> bool:
    return activity_of(frames.splitlines()[:_MOST_FRAMES]) == Activity.LOADING


def add_frame(link: Link, process: Process, now_ms: int) -> None:
    """The commonest since the chain began. A Python frame says more than a native one."""
    sampled = Counter(
        sample.frame
        for sample in process.samples
        if link.since_ms <= sample.time_ms <= now_ms and sample.tid == link.tid and sample.frame
    )
    native = Counter(
        call.frame
        for call in process.slow
        if link.since_ms <= call.time_ms <= now_ms and call.tid == link.tid and call.frame
        if not link.families or call.family in link.families
    )
    if not link.frame and (frames := sampled or native):
        link.frame, link.is_python = frames.most_common(1)[0][0], bool(sampled)
