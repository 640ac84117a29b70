"""What the samples of one device show, taken together across files."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cmp_to_key, wraps
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from gpusleuth.detectors.hardware.fault import Fault, Harm, Proof
from gpusleuth.detectors.hardware.machines import Machines, machine_of, seconds_between
from gpusleuth.detectors.hardware.xids import XIDS
from gpusleuth.detectors.verdicts.wording import name_gpu, shortened
from gpusleuth.schemas.findings import Detail, Finding
from gpusleuth.schemas.verdict import Culprit


class Growth(NamedTuple):
    amount: int
    seconds: float | None

    def exceeds(self, least: int, per_hour: float) -> bool:
        return self.amount >= least and self.amount * 3600 >= per_hour * (self.seconds or 0)

    def __str__(self) -> str:
        over = f"in {self.seconds:,.0f} s" if self.seconds else "between readings"
        return f"rose by {self.amount:,} {over}"


@dataclass
class Readings:
    device: Culprit
    name: str
    summaries: list[Finding]  # one a source, the oldest first where that is known

    @property
    def machine(self) -> str:
        return machine_of(self.summaries[0])

    def _having(self, name: str) -> list[Finding]:
        return [found for found in self.summaries if name in found.details]

    def latest(self, name: str) -> Detail:
        for found in reversed(self.summaries):
            if name in found.details:
                return found.details[name]
        return None

    def number(self, name: str) -> float | None:
        value = self.latest(name)
        return value if isinstance(value, int | float) else None

    def growth(self, counter: str) -> Growth | None:
        """None when there is only one reading."""
        having = self._having(counter)
        if sum(_whole(found, "readings") for found in having) < 2:
            return None
        seconds = seconds_between(having[0].first, having[-1].last)
        if not seconds:
            having.sort(key=lambda found: _whole(found, counter))  # counters only rise
        start = _whole(having[0], f"{counter}_from")
        return Growth(max(_whole(having[-1], counter) - start, 0), seconds)

    def cite(self, name: str, figures: str) -> Finding:
        """The latest reading of `name`, worded as evidence."""
        having = self._having(name) or self.summaries
        if (
            not seconds_between(having[0].first, having[-1].last)
            and f"{name}_from" in having[0].details
        ):
            having = sorted(having, key=lambda found: _whole(found, name))
        text = f"{self.name}: {figures}"
        return msgspec.structs.replace(having[-1], text=text, first=having[-1].last)

    def fault(self, what: str, name: str, figures: str, proof: Proof = Proof.ITSELF) -> Fault:
        evidence = [self.cite(name, figures)]
        return Fault(f"{self.name} {what}", self.device, evidence, proof=proof, lasting=True)


_Gather = Callable[[Machines], list[Readings]]


def _whole(found: Finding, name: str) -> int:
    value = found.details.get(name)
    return value if isinstance(value, int) else 0


def _in_order(summaries: list[Finding]) -> list[Finding]:
    def later(one: Finding, other: Finding) -> int:
        return round(1000 * (seconds_between(other.last, one.last) or 0))

    return sorted(summaries, key=cmp_to_key(later))


def _current(machines: Machines, kind: str) -> Iterator[Finding]:
    return (found for found in machines.of(kind) if not machines.rebooted_since(found))


def _once(gather: _Gather) -> _Gather:
    """Most patterns ask for the same devices. They share the list, and must not change it."""
    gathered: WeakKeyDictionary[Machines, list[Readings]] = WeakKeyDictionary()

    @wraps(gather)
    def remembered(machines: Machines) -> list[Readings]:
        if machines not in gathered:
            gathered[machines] = gather(machines)
        return gathered[machines]

    return remembered


@_once
def gpus(machines: Machines) -> list[Readings]:
    groups: dict[tuple[object, ...], tuple[Culprit, list[Finding]]] = {}
    for found in _current(machines, "gpu_reading"):
        gpu = machines.gpu_of(found)
        key = machine_of(found), gpu.pci or gpu.gpu_uuid or gpu.gpu_index
        if key[1] is None and machines.followed_by(found, "driver_ready"):
            continue  # a refusal by the driver as a whole, which has since ended
        groups.setdefault(key, (gpu, []))[1].append(found)
    return [Readings(gpu, name_gpu(gpu), _in_order(seen)) for gpu, seen in groups.values()]


def _named(groups: dict[tuple[str, str], list[Finding]], noun: str) -> list[Readings]:
    readings = []
    for (_, name), seen in groups.items():
        device = Culprit(seen[0].node, pci=next((found.pci for found in seen if found.pci), None))
        readings.append(Readings(device, f"{noun} {name}{on_node(device)}", _in_order(seen)))
    return readings


@_once
def ports(machines: Machines) -> list[Readings]:
    """perfquery knows a port only by its LID, which ibstat ties to a device."""
    summaries = list(_current(machines, "port_reading"))
    names = {
        (machine_of(found), f"LID {found.details.get('lid')}"): found.variant
        for found in summaries
        if not found.variant.startswith("LID ")
    }
    groups = defaultdict(list)
    for found in summaries:
        machine = machine_of(found)
        found = msgspec.structs.replace(
            found, variant=names.get((machine, found.variant), found.variant)
        )
        groups[machine, found.variant].append(found)
    return _named(groups, "port")


@_once
def pci_devices(machines: Machines) -> list[Readings]:
    groups = defaultdict(list)
    for found in _current(machines, "pci_reading"):
        groups[machine_of(found), found.variant].append(found)
    return _named(groups, "PCIe device")


def on_node(device: Culprit) -> str:
    return f" on {device.node}" if device.node else ""


def gauge_faults(machines: Machines, pattern: str) -> Iterator[Fault]:
    """The last Xid has no time, so it takes a change, or a GPU gone silent, to be an alarm."""
    every = gpus(machines)
    answering = {gpu.machine for gpu in every if gpu.latest("answers")}
    for gpu in every:
        code = int(gpu.number("last_xid") or 0)
        xid = XIDS.get(code)
        if not xid or xid.pattern != pattern or xid.proof is None:
            continue
        is_new = any(found.details.get("first_xid", code) != code for found in gpu.summaries)
        is_silent = gpu.machine in answering and not gpu.latest("answers")
        figures = f"the last Xid is {code}" + ", and it gives no readings" * is_silent
        figures += ", which it was not at first" * is_new
        proof = xid.proof if is_new or is_silent else Proof.A_FAILURE
        fault = gpu.fault(f"has {xid.meaning} (Xid {code})", "last_xid", figures, proof)
        fault.follower = True
        yield fault


def diagnosed_faults(machines: Machines, pattern: str, harm: Harm = Harm.WORK) -> Iterator[Fault]:
    for found in machines.of("diagnostic_alarm"):
        if found.variant == pattern:
            gpu = machines.gpu_of(found)
            test = shortened(str(found.details["test"] or "diagnostic"), 40)
            summary = f"{name_gpu(gpu)} failed the {test} test"
            yield Fault(summary, gpu, [found], harm=harm, lasting=True)
