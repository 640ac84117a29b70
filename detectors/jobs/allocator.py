"""Reads the figures in PyTorch's out-of-memory message, in its old and its new wording."""

import re
from dataclasses import dataclass

_AMOUNT = r"(\d{1,15}(?:\.\d{1,6})?) ?([KMGT]iB|bytes)"
_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1, "TiB": 2**10}
# Below these shares of the GPU, a CUDA context and NCCL's buffers or ordinary slack explain it.
_FOREIGN_SHARE = 0.2
_NAMED_FOREIGN_SHARE = 0.1
_FRAGMENTED_SHARE = 0.08


def _amounts(wording: str, text: str) -> list[float]:
    found = re.findall(wording.format(_AMOUNT), text, re.ASCII)
    return [float(number) * _GIB[unit] for number, unit in found]


def _amount(text: str, *wordings: str) -> float | None:
    return next((gib for wording in wordings for gib in _amounts(wording, text)), None)


@dataclass(frozen=True)
class Figures:
    """In GiB."""

    wanted: float
    capacity: float
    free: float
    allocated: float
    idle: float  # reserved by the allocator, and unused
    foreign: float  # in use outside this process
    others_named: bool

    @property
    def is_shared(self) -> bool:
        share = _NAMED_FOREIGN_SHARE if self.others_named else _FOREIGN_SHARE
        return self.foreign >= max(share * self.capacity, self.wanted - self.free)

    @property
    def is_fragmented(self) -> bool:
        return self.idle >= max(_FRAGMENTED_SHARE * self.capacity, self.wanted - self.free)


def figures_in(text: str) -> Figures | None:
    wanted = _amount(text, "Tried to allocate {}")
    capacity = _amount(text, "total capaci?ty of {}", "{} total capacity")
    free = _amount(text, "of which {} is free", "{} free")
    allocated = _amount(text, "{} is allocated by PyTorch", "{} already allocated")
    if wanted is None or not capacity or free is None or allocated is None:
        return None
    idle = _amount(text, "{} is reserved by PyTorch but", "{} cached")
    if idle is None:
        idle = max((_amount(text, "{} reserved in total") or 0) - allocated, 0)
    listed = _amounts(r"Process \d+ has {}", text)
    own = _amount(text, "this process has {}")
    # In a container the process does not know its own pid, and lists itself among the others.
    if own is None and (fitting := [gib for gib in listed if gib >= (allocated + idle) * 0.99]):
        listed.remove(own := min(fitting))
    foreign = sum(listed) if listed else capacity - free - (own or allocated + idle)
    return Figures(wanted, capacity, free, allocated, idle, foreign, bool(listed))
