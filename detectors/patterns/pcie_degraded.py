from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from gpusleuth.detectors.hardware.fault import Fault, Harm
from gpusleuth.detectors.hardware.machines import Machines, machine_of
from gpusleuth.detectors.hardware.readings import (
    Readings,
    diagnosed_faults,
    gpus,
    on_node,
    pci_devices,
)
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.signatures.kernel import PCI
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.verdict import Culprit

_GTS_OF_GEN = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}
_UNITS = {"width": "x{:g}", "speed": "{:g} GT/s"}


@dataclass
class _Link:
    """A link's width or its speed."""

    measure: str
    value: float
    capable: float | None
    family: object  # links of one family should be alike
    device: Culprit
    on_gpu: bool
    seen: Finding


def _sampled(read: Readings, family: object, on_gpu: bool, *figures: float | None) -> list[_Link]:
    """`figures`: the width and its most, then the speed and its most."""
    links = []
    for measure, value, most in zip(_UNITS, figures[::2], figures[1::2], strict=True):
        if value:
            unit = _UNITS[measure]
            text = f"link at {unit.format(value)}" + (f" of {unit.format(most)}" if most else "")
            seen = read.cite("pcie_width", text)
            links.append(_Link(measure, value, most, family, read.device, on_gpu, seen))
    return links


def _links(machines: Machines) -> Iterator[_Link]:
    for found in machines.of("nic_pcie_link"):
        for measure in () if machines.rebooted_since(found) else _UNITS:
            value = float(str(found.details[measure]))
            most = float(str(found.details.get(f"most_{measure}", value)))
            yield _Link(
                measure, value, most, "NIC", Culprit(found.node, pci=found.pci), False, found
            )
    for gpu in gpus(machines):
        gens = (int(gpu.number(name) or 0) for name in ("busy_pcie_gen", "pcie_max_gen"))
        widths = map(gpu.number, ("pcie_width", "pcie_max_width"))
        yield from _sampled(gpu, gpu.latest("model"), True, *widths, *map(_GTS_OF_GEN.get, gens))
    for card in pci_devices(machines):
        on_gpu = bool(card.latest("is_gpu"))
        figures = map(card.number, ("width", "max_width", "speed_gts", "max_speed_gts"))
        yield from _sampled(card, card.latest("description"), on_gpu, *figures)


def _usual(link: _Link, alike: list[_Link], in_slot: list[_Link]) -> float | None:
    """What the same slot has on other nodes, or else what the link's siblings have."""
    machine = machine_of(link.seen)
    peers = [peer for peer in in_slot if machine_of(peer.seen) != machine]
    if not peers:
        # The ports of one card share its link.
        card = (link.device.pci or "")[:-1]
        peers = [
            peer
            for peer in alike
            if peer is not link
            and not (card and machine_of(peer.seen) == machine and card in (peer.device.pci or ""))
        ]
    values = sorted(peer.value for peer in peers)
    return values[len(values) // 2] if values else None


def find_faults(machines: Machines) -> Iterator[Fault]:
    links = list(_links(machines))
    alike, in_slot = defaultdict(list), defaultdict(list)
    for link in links:
        alike[link.measure, link.family, link.capable].append(link)
        in_slot[link.measure, link.family, link.device.pci or id(link)].append(link)
    for link in links:
        if link.capable and link.value >= link.capable:
            continue
        slot = in_slot[link.measure, link.family, link.device.pci or id(link)]
        usual = _usual(link, alike[link.measure, link.family, link.capable], slot)
        if usual and link.value < usual:
            unit, device = _UNITS[link.measure], link.device
            which = device.pci or device.gpu_index
            summary = (
                f"the PCIe link of {'GPU' if link.on_gpu else 'NIC'} {which}{on_node(device)} runs"
                f" at {unit.format(link.value)}, where its peers' run at {unit.format(usual)}"
            )
            yield Fault(
                summary, device, [link.seen], harm=Harm.SPEED, on_gpu=link.on_gpu, lasting=True
            )
    yield from diagnosed_faults(machines, "pcie_degraded", Harm.SPEED)


PATTERN = Pattern(
    id="pcie_degraded",
    title="A GPU's or NIC's PCIe link trained narrower or slower than its peers'",
    severity="warning",
    depth=Depth.HARDWARE,
    remedy=Remedy(
        "drain_node",
        "Drain the node and power-cycle it, so that the link trains again; reseat the card if it"
        " stays low. Move the job at its next checkpoint.",
        drain=True,
    ),
    runbook="""\
1. Compare `LnkSta` with `LnkCap` in `lspci -vv -s ADDRESS`, and on the bridges above it.
2. An idle GPU drops to 2.5 GT/s, which is normal. Lost width never is.
3. Power-cycle the node. If the link stays low, reseat the card and its riser.
4. Check the bandwidth with `dcgmi diag -r 2` or `ib_write_bw` before the node takes jobs again.""",
    signatures=(
        Signature(
            "nic_pcie_link",
            ("available PCIe bandwidth",),
            rf"(?:mlx[45]_core|bnxt_en|ionic) (?P<pci>{PCI}): [\d.]+ Gb/s available PCIe bandwidth"
            r"(?:, limited by | \()(?P<speed>\d+(?:\.\d+)?) GT/s (?:PCIe )?x(?P<width>\d+) link"
            r"(?:.* with (?P<most_speed>\d+(?:\.\d+)?) GT/s (?:PCIe )?x(?P<most_width>\d+) link)?",
            printed_by="kernel",
        ),
    ),
    find_faults=find_faults,
)
