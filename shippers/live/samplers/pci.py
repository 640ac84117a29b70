"""pci_samples: the link and the AER counters of GPUs and RDMA adapters, from sysfs."""

import re
import time
from pathlib import Path

from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.notation import pci_address
from gpusleuth.shippers.live.small_files import entries, number, table, text
from gpusleuth.shippers.live.source import Source, Stamper
from gpusleuth.shippers.live.workloads import Workloads
from gpusleuth.shippers.settings import ShipSettings

SOURCE = "pci"
EVERY_S = 15.0
_READS_A_SEARCH = 20

_GPU_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD/ATI"}
_GPU_CLASSES = {"0x03": "Display controller", "0x12": "Processing accelerator"}
_AER = {
    "aer_corrected": ("aer_dev_correctable", "TOTAL_ERR_COR"),
    "aer_nonfatal": ("aer_dev_nonfatal", "TOTAL_ERR_NONFATAL"),
    "aer_fatal": ("aer_dev_fatal", "TOTAL_ERR_FATAL"),
}
# A device that does not answer reads as all ones, which is none of these.
_WIDTHS = (1, 2, 4, 8, 12, 16, 32)


def _description(device: Path) -> str | None:
    """What it is and which model, since links are compared within a model. None for others."""
    kind, vendor = text(device, "class"), text(device, "vendor")
    if kind[:4] in _GPU_CLASSES and vendor in _GPU_VENDORS:
        what = f"{_GPU_CLASSES[kind[:4]]}: {_GPU_VENDORS[vendor]}"
    elif kind[:4] == "0x02" and (kind[:6] == "0x0207" or (device / "infiniband").exists()):
        what = "InfiniBand or RoCE adapter"
    else:
        return None
    return f"{what} [{vendor[2:]}:{text(device, 'device')[2:]}]"


def _link(device: Path) -> Row:
    row: Row = {}
    # Asking would wake a device that sleeps, and its link is down meanwhile.
    if text(device, "power/runtime_status") == "suspended":
        return row
    for prefix, file in (("", "current"), ("max_", "max")):
        speed = re.match(r"(\d+(?:\.\d+)?) GT/s", text(device, f"{file}_link_speed"))
        width = number(device, f"{file}_link_width")
        row[f"{prefix}speed_gts"] = float(speed[1]) if speed else None
        row[f"{prefix}width"] = width if width in _WIDTHS else None
    return row


def _errors(device: Path) -> Row:
    return {name: table(device, file).get(total) for name, (file, total) in _AER.items()}


class PciDevices(Source):
    def __init__(self, node: str, sys: Path = Path("/sys"), every_s: float = EVERY_S) -> None:
        super().__init__(SOURCE, node, subject=SOURCE)
        self._folder, self._every_s = sys / "bus/pci/devices", every_s
        self._stamper = Stamper("pci_samples", SOURCE, node)
        self._cards: dict[Path, str] = {}
        self._bridges: set[Path] = set()
        self._due, self._reads = 0.0, 0
        self._has_aer = False

    def read(self) -> list[Chunk]:
        if time.monotonic() < self._due:
            return []
        self._due = time.monotonic() + self._every_s
        if self._reads % _READS_A_SEARCH == 0:
            self._find()
        self._reads += 1
        rows = [
            {"pci": pci_address(card.name), "description": what} | _link(card) | _errors(card)
            for card, what in self._cards.items()
        ]
        # An error is counted at the end of the link that received it, which may be the bridge.
        for bridge in sorted(self._bridges):
            if (errors := _errors(bridge))["aer_corrected"] is not None:
                rows.append({"pci": pci_address(bridge.name)} | errors)
        self._has_aer = any(row["aer_corrected"] is not None for row in rows)
        problem = f"no GPU or RDMA adapter is in {self._folder}"
        self.health.only({} if rows else {SOURCE: problem}, missing=SOURCE)
        return self._stamper.chunks(rows)

    def describe(self) -> str:
        counters = "AER counters" if self._has_aer else "no AER counters"
        return f"GPUs and adapters: {len(self._cards)}; {counters}" if self._cards else ""

    def _find(self) -> None:
        self._cards = {
            device.resolve(): what
            for device in entries(self._folder)
            # A virtual function has no link of its own.
            if (what := _description(device))
            and pci_address(device.name)
            and not (device / "physfn").exists()
        }
        above = {folder for card in self._cards for folder in card.parents}
        self._bridges = {folder for folder in above if pci_address(folder.name)}


def sources(settings: ShipSettings, workloads: Workloads) -> list[Source]:
    return [PciDevices(workloads.node)] if settings.host else []
