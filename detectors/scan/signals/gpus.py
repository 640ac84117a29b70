"""Each GPU's state, its clock under load, and what has been holding that clock down."""

from itertools import compress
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


def _slide(window: list[list[Any]], sample: list[Any]) -> None:
    for figures, value in zip(window, sample, strict=True):
        figures.append(value)
        del figures[:-_WINDOW]


def _under_load(row: Row, notes: dict[str, Any]) -> dict[str, Detail]:
    reasons = row["clock_reasons"] or 0
    brake = next((bit for bit in _BRAKES if reasons & bit), 0)
    utilization = row["utilization_pct"]
    busy = not reasons & _IDLE and utilization is not None and utilization >= _BUSY_PCT
    # A list for each figure, so that a window with no brake in it is hardly read.
    window = notes.get("latest") or notes.setdefault("latest", [[] for _ in ("brake", *_LEVELS)])
    brakes, *levels = window
    # An idle GPU says nothing of its speed, unless the hardware brakes it even then.
    if busy or (brake and not (brake == 0x20 and reasons & _IDLE)):
        _slide(window, [brake, *map(row.get, _LEVELS)])
    elif brakes and not row["source_id"]:
        _slide(window, [0, *(None for _ in _LEVELS)])
    braked = list(filter(None, brakes))
    # A live sampler's first seconds are too few to judge.
    least = 1 if row["source_id"] else _HELD_SAMPLES
    held = len(braked) >= least and (
        len(braked) >= _HELD_SHARE * len(brakes) or all(brakes[-_HELD_SAMPLES:])
    )
    states: dict[str, Detail] = {}
    if brakes and row["clock_reasons"] is not None:
        states["brake"] = _BRAKES[braked[-1]] if held else ""
    for name, level in zip(_LEVELS, levels, strict=True):
        samples = compress(level, brakes) if held else level[-_HELD_SAMPLES:]
        values = [value for value in samples if value is not None]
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
