"""port_samples: the state and counters of every InfiniBand and RoCE port, from sysfs."""

import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.notation import pci_address
from gpusleuth.shippers.live.small_files import entries, number, text, whole
from gpusleuth.shippers.live.source import Source, Stamper
from gpusleuth.shippers.live.workloads import Workloads
from gpusleuth.shippers.settings import ShipSettings

SOURCE = "infiniband"
# Each file costs a command to the adapter's firmware, so most are read only now and then.
EVERY_S, IN_FULL_EVERY_S = 5.0, 30.0

_COUNTERS = {
    "link_recoveries": "link_error_recovery",
    "symbol_errors": "symbol_error",
    "receive_errors": "port_rcv_errors",
    "transmit_discards": "port_xmit_discards",
    "transmit_wait": "port_xmit_wait",
}
_WORD_COUNTERS = {"transmit_bytes": "port_xmit_data", "receive_bytes": "port_rcv_data"}
_BYTES_PER_WORD, _FULL_32_BITS = 4, 0xFFFFFFFF
# Each of these events makes a queue pair send again.
_RESENDS = ("local_ack_timeout_err", "packet_seq_err", "implied_nak_seq_err", "roce_adp_retrans")


def _named(port: Path, name: str) -> str | None:
    """The file reads as "4: ACTIVE"."""
    return text(port, name).rpartition(": ")[2] or None


def _details(port: Path) -> Row:
    row: Row = {name: number(port, f"counters/{file}") for name, file in _COUNTERS.items()}
    for name, file in _WORD_COUNTERS.items():
        # A full 32-bit counter would pass for a port with no traffic.
        if (words := number(port, f"counters/{file}")) not in (None, _FULL_32_BITS):
            row[name] = whole(str((words or 0) * _BYTES_PER_WORD))
    resends = [n for name in _RESENDS if (n := number(port, f"hw_counters/{name}")) is not None]
    rate = re.match(r"(\d+(?:\.\d+)?) Gb", text(port, "rate"))
    lid = re.fullmatch(r"0x([0-9a-f]{1,4})", text(port, "lid"))
    return row | {
        "device": port.parents[1].name,
        "port": int(port.name),
        "pci": pci_address((port.parents[1] / "device").resolve().name),
        "lid": int(lid[1], 16) if lid and int(lid[1], 16) not in (0, 0xFFFF) else None,
        "link_layer": text(port, "link_layer") or None,
        "physical_state": _named(port, "phys_state"),
        "rate_gbps": float(rate[1]) if rate else None,
        "retransmits": whole(str(sum(resends))) if resends else None,
    }


@dataclass
class _Port:
    folder: Path
    # Chosen once: a change from one counter to another would read as drops.
    drops_file: Path
    link: Row = field(default_factory=dict)


class Ports(Source):
    def __init__(self, node: str, sys: Path = Path("/sys"), every_s: float = EVERY_S) -> None:
        super().__init__(SOURCE, node, subject=SOURCE)
        self._classes, self._every_s = sys / "class", every_s
        self._stamper = Stamper("port_samples", SOURCE, node)
        self._ports: dict[Path, _Port] = {}
        self._due = self._due_in_full = 0.0

    def read(self) -> list[Chunk]:
        now = time.monotonic()
        if now < self._due:
            return []
        self._due = now + self._every_s
        if in_full := now >= self._due_in_full:
            self._due_in_full = now + self._every_s * IN_FULL_EVERY_S / EVERY_S
            self._find()
        rows, problems = [], {}
        for port in self._ports.values():
            link = {
                "state": _named(port.folder, "state"),
                "link_downed": number(port.drops_file.parent, port.drops_file.name),
            }
            if link["state"] is None:
                name = f"{SOURCE} {port.folder.parents[1].name}:{port.folder.name}"
                problems[name] = "the port's state cannot be read"
            elif in_full or link != port.link:
                rows.append(link | _details(port.folder))
            port.link = link
        if not self._ports:
            problems[SOURCE] = f"no InfiniBand or RoCE port is in {self._classes}/infiniband"
        self.health.only(problems, missing=SOURCE)
        return self._stamper.chunks(rows)

    def describe(self) -> str:
        active = sum(port.link.get("state") == "ACTIVE" for port in self._ports.values())
        return f"{active} of {len(self._ports)} ports active" if self._ports else ""

    def _find(self) -> None:
        folders = [
            port
            for device in entries(self._classes / "infiniband")
            # On its host, a virtual function repeats its adapter, and goes down with each pod.
            if not (device / "device/physfn").exists()
            for port in entries(device / "ports")
            if whole(port.name) is not None
        ]
        self._ports = {
            port: self._ports.get(port) or _Port(port, self._drops_file(port)) for port in folders
        }

    def _drops_file(self, port: Path) -> Path:
        """A RoCE port's link is its network interface's, which every driver counts."""
        interface = text(port, "link_layer") == "Ethernet" and text(port, "gid_attrs/ndevs/0")
        file = self._classes / f"net/{interface}/carrier_down_count"
        return file if interface and file.exists() else port / "counters/link_downed"


def sources(settings: ShipSettings, workloads: Workloads) -> list[Source]:
    return [Ports(workloads.node)] if settings.host else []
