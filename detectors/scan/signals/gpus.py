"""Each GPU's state, its clock under load, and what has been holding that clock down."""

from statistics import median
from typing import Any

import polars as pl

from gpusleuth.detectors.scan.signals import NotesOf, Scanned
from gpusleuth.detectors.scan.steady import unless_steady
from gpusleuth.detectors.scan.summaries import summarise
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.findings import Detail

SIGNAL = "gpu_samples"

_COUNTERS = (
    *("ecc_corrected", "ecc_uncorrected", "remapped_uncorrected"),
    *("thermal_violation_ns", "pcie_replays", "nvlink_errors"),
)
_STATES = (
    *("model", "power_limit_w", "default_power_limit_w", "max_sm_clock_mhz"),
    *("remap_pending", "remap_failed", "pcie_max_gen", "pcie_max_width", "nvlinks_down"),
)
_LEVELS = ("sm_clock_mhz", "temperature_c", "memory_temperature_c")
# NVML's clock event bits, the most specific first.
_IDLE = 0x1
_BRAKES = {0x80: "power brake", 0x40: "hardware thermal", 0x20: "software thermal", 0x8: "hardware"}
_BUSY_PCT = 50
_WINDOW = 60
# A brake counts if it was on for this share of the window, or for the last so many samples.
_HELD_SHARE = 0.25
_HELD_SAMPLES = 20


def _name(row: Row) -> str:
    return str(row["pci"] or row["gpu_uuid"] or row["gpu_index"])


def _under_load(row: Row, notes: dict[str, Any]) -> dict[str, Detail]:
    reasons = row["clock_reasons"] or 0
    brake = next((bit for bit in _BRAKES if reasons & bit), 0)
    utilization = row["utilization_pct"]
    busy = not reasons & _IDLE and utilization is not None and utilization >= _BUSY_PCT
    window = notes.setdefault("window", [])
    # An idle GPU says nothing of its speed, unless the hardware brakes it even then.
    if busy or (brake and not (brake == 0x20 and reasons & _IDLE)):
        window.append([brake, *map(row.get, _LEVELS)])
    elif window and not row["source_id"]:
        window.append([0, *(None for _ in _LEVELS)])
    del window[:-_WINDOW]
    braked = [sample for sample in window if sample[0]]
    # A live sampler's first seconds are too few to judge.
    least = 1 if row["source_id"] else _HELD_SAMPLES
    held = len(braked) >= least and (
        len(braked) >= _HELD_SHARE * len(window) or all(s[0] for s in window[-_HELD_SAMPLES:])
    )
    samples = braked if held else window[-_HELD_SAMPLES:]
    states: dict[str, Detail] = {}
    if window and row["clock_reasons"] is not None:
        states["brake"] = _BRAKES[braked[-1][0]] if held else ""
    for column, name in enumerate(_LEVELS, 1):
        values = [sample[column] for sample in samples if sample[column] is not None]
        states[name] = float(median(values)) if len(values) >= least else None
    # A link drops to Gen1 when idle, and takes a moment to come back.
    if busy and row["pcie_gen"]:
        notes["gens"] = [*notes.get("gens", [])[-2:], row["pcie_gen"]]
        states["busy_pcie_gen"] = max(notes["gens"])
    return states


def _states(row: Row, notes: dict[str, Any]) -> dict[str, Detail]:
    states: dict[str, Detail] = {name: row[name] for name in (*_STATES, "pcie_width", "last_xid")}
    if row["last_xid"] is not None:
        states["first_xid"] = notes.setdefault("first_xid", row["last_xid"])
    if row["nvlinks_down"] is not None:
        notes["fewest_down"] = min(row["nvlinks_down"], notes.get("fewest_down", 1 << 16))
        states["fewest_nvlinks_down"] = notes["fewest_down"]
    states["answers"] = any(row[name] is not None for name in (*_LEVELS, "memory_used_bytes"))
    states["error"] = row["error"] or ("" if states["answers"] else None)
    return states | _under_load(row, notes)


def scan(rows: pl.DataFrame, notes_of: NotesOf) -> Scanned:
    telling = (*_COUNTERS, *_STATES, "pci", "pcie_width", "pcie_gen", "last_xid", "error")
    is_braked = (pl.col("clock_reasons") & sum(_BRAKES)) != 0
    rows = unless_steady(rows, notes_of, telling, is_braked)
    return summarise(rows, notes_of, "gpu_reading", _name, _states, _COUNTERS)
