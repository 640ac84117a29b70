"""All that is known of some machines from their own logs."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from gpusleuth.detectors.stamps import exact_seconds, surely_before
from gpusleuth.schemas.findings import Finding, Stamp
from gpusleuth.schemas.verdict import Culprit

_NAME_A_GPU = ("gpu_reading", "gpu_identity")
_GpuNames = tuple[str | None, str | None, int | None]  # address, UUID, index


def machine_of(found: Finding) -> str:
    """A log that names no host still belongs to one machine."""
    return found.node or found.source


class Machines:
    def __init__(self, findings: Sequence[Finding]) -> None:
        anchors = {(f.source, f.node, f.era): f for f in findings if f.kind == "clock_anchor"}
        self.nodes = {found.node for found in findings if found.node}
        self._by_kind: dict[str, list[Finding]] = defaultdict(list)
        self._by_place: dict[tuple[str, str], list[Finding]] = defaultdict(list)
        for found in findings:
            if anchor := anchors.get((found.source, found.node, found.era)):
                first, last = _dated(found.first, anchor), _dated(found.last, anchor)
                found = msgspec.structs.replace(found, first=first, last=last)
            self._by_kind[found.kind].append(found)
            self._by_place[machine_of(found), found.kind].append(found)
        # Dictionaries as ordered sets: a GPU is named once in each of many scrapes.
        self._gpu_names: dict[str, dict[_GpuNames, None]] = defaultdict(dict)
        for found in self.of(*_NAME_A_GPU):
            self._gpu_names[machine_of(found)][found.pci, found.gpu_uuid, found.gpu_index] = None

    def of(self, *kinds: str) -> list[Finding]:
        return [found for kind in kinds for found in self._by_kind.get(kind, ())]

    def on(self, machine: str, *kinds: str) -> list[Finding]:
        return [found for kind in kinds for found in self._by_place.get((machine, kind), ())]

    def rebooted_since(self, found: Finding) -> bool:
        return any(_is_later_boot(boot, found) for boot in self.on(machine_of(found), "boot"))

    def followed_by(self, found: Finding, kind: str) -> bool:
        """Whether the machine logged a line of this kind after the finding's last."""
        later = self.on(machine_of(found), kind)
        return any((seconds_between(found.last, other.last) or 0) > 0 for other in later)

    def gpus_on(self, machine: str) -> set[str]:
        """The addresses of the GPUs that the machine is known to have."""
        return {found.pci for found in self.on(machine, *_NAME_A_GPU, "xid") if found.pci}

    def gpu_of(self, found: Finding) -> Culprit:
        """The finding's GPU, by every name that the machine's records give it."""
        index, uuid, pci = found.gpu_index, found.gpu_uuid, found.pci
        for names in self._gpu_names.get(machine_of(found), ()):
            pairs = zip((pci, uuid, index), names, strict=True)
            if next((ours == theirs for ours, theirs in pairs if None not in (ours, theirs)), None):
                pci, uuid = pci or names[0], uuid or names[1]
                index = names[2] if index is None else index
        return Culprit(found.node, None, index, uuid, pci)


def seconds_between(earlier: Stamp, later: Stamp) -> float | None:
    """For two stamps of one machine and one boot, whose uptimes can be compared."""
    if earlier.uptime_us is not None and later.uptime_us is not None:
        return (later.uptime_us - earlier.uptime_us) / 1e6
    return exact_seconds(earlier, later)


def share_uptime(one: Finding, other: Finding) -> bool:
    return machine_of(one) == machine_of(other) and one.boot_id == other.boot_id


def seconds_apart(one: Finding, other: Finding) -> float | None:
    """The shortest time between an end of one and an end of the other."""
    pairs = [(a, b) for a in (one.first, one.last) for b in (other.first, other.last)]
    if not share_uptime(one, other):
        pairs = [(Stamp(a.time_ms, a.clock), b) for a, b in pairs]
    gaps = (seconds_between(*pair) for pair in pairs)
    return min((abs(seconds) for seconds in gaps if seconds is not None), default=None)


def _is_later_boot(boot: Finding, found: Finding) -> bool:
    if boot.boot_id != found.boot_id:
        return boot.seen_ms > found.seen_ms
    if boot.source == found.source:
        return boot.era > found.era
    return surely_before(found.last, boot.first)


def _dated(stamp: Stamp, anchor: Finding) -> Stamp:
    if stamp.time_ms is not None or stamp.uptime_us is None or anchor.first.uptime_us is None:
        return stamp
    since_ms = (stamp.uptime_us - anchor.first.uptime_us) / 1000
    epoch_ms = float(str(anchor.details["epoch_s"])) * 1000
    return msgspec.structs.replace(stamp, time_ms=round(epoch_ms + since_ms))
