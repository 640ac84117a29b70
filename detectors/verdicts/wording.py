"""How verdicts name ranks and devices, and cite lines."""

from collections.abc import Collection, Iterable

from gpusleuth.detectors.stamps import as_datetime
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.notation import format_ranks
from gpusleuth.schemas.verdict import Culprit, Evidence

_MOST_NAMED = 4
_LONGEST_LIST = 60


def cite(found: Finding) -> Evidence:
    return Evidence(
        source=found.source,
        line=found.line,
        node=found.node,
        time=as_datetime(found.first.time_ms),
        text=found.text,
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, most: int = 140) -> str:
    return text if len(text) <= most else text[: most - 3].rstrip() + "..."


def name_ranks(ranks: Collection[int]) -> str:
    listed = format_ranks(sorted(ranks))
    if len(listed) > _LONGEST_LIST:
        return counted(len(ranks), "rank")
    return f"rank{'' if len(ranks) == 1 else 's'} {listed}"


def _name_process(culprit: Culprit) -> str:
    who = "a process" if culprit.rank is None else f"rank {culprit.rank}"
    return f"{who} on {culprit.node}" if culprit.node else who


def name_culprits(culprits: Iterable[Culprit]) -> str:
    names = [_name_process(culprit) for culprit in culprits]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:]))) or "a process"


def name_gpu(device: Culprit) -> str:
    which = device.pci or device.gpu_index
    gpu = "a GPU" if which is None else f"GPU {which}"
    return f"{gpu} on {device.node}" if device.node else gpu


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
