"""Which GPUs run slower than their peers, and whether heat or power holds them back."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpusleuth.detectors.hardware.fault import Fault, Harm, Proof
from gpusleuth.detectors.hardware.machines import Machines, seconds_apart
from gpusleuth.detectors.hardware.readings import Readings, diagnosed_faults, gpus

_HOT_C = 83
_HOT_MEMORY_C = 92
# Shares of the peers' clock. A busy GPU at its power cap runs up to a third below a waiting one.
_HARDLY_SLOWER = 0.93
_SLOWER = 0.85
_CRAWLING = 0.55
_LOWERED_LIMIT = 0.85
_VIOLATED_SHARE = 0.1
_VIOLATED_S = 30
_SENSOR_WITHIN_S = 86_400
_FIGURES = {
    "sm_clock_mhz": "clock {:.0f} MHz",
    "temperature_c": "core {:.0f} C",
    "memory_temperature_c": "memory {:.0f} C",
    "power_limit_w": "power limit {:.0f} W",
}


def _usual(peers: Sequence[Readings], name: str) -> float | None:
    """The upper median, which one bad node of two does not drag down."""
    values = sorted(value for gpu in peers if (value := gpu.number(name)))
    return values[len(values) // 2] if values else None


def _share(value: float | None, usual: float | None) -> float | None:
    return value / usual if value and usual else None


def _seconds_too_hot(gpu: Readings) -> float:
    growth = gpu.growth("thermal_violation_ns")
    seconds = growth.amount / 1e9 if growth else 0
    least = max(_VIOLATED_S, _VIOLATED_SHARE * ((growth and growth.seconds) or 0))
    return seconds if seconds >= least else 0


def _cause(gpu: Readings, pace: float | None, limit: float | None) -> tuple[str, str, Proof] | None:
    """`pace` and `limit` are its clock and its power limit, as shares of the usual."""
    brake = str(gpu.latest("brake") or "")
    hot = (gpu.number("temperature_c") or 0) >= _HOT_C or (
        gpu.number("memory_temperature_c") or 0
    ) >= _HOT_MEMORY_C
    if brake == "power brake":
        return "power_throttle", "is held back by the hardware power brake", Proof.ITSELF
    if pace is not None and pace >= _HARDLY_SLOWER and "hardware" not in brake:
        return None
    if "thermal" in brake or _seconds_too_hot(gpu) or (hot and (brake or (pace or 1) < _SLOWER)):
        return "thermal_throttle", "is slowed down by heat", Proof.ITSELF
    if brake:
        return "power_throttle", "is in hardware slowdown while cool", Proof.ITSELF
    if (limit or 1) < _LOWERED_LIMIT:
        proof = Proof.ITSELF if pace else Proof.NO_ALIBI
        return "power_throttle", "has a lower power limit than its peers", proof
    if (pace or 1) < _CRAWLING:
        return "power_throttle", "runs far below its peers' clock while cool", Proof.ITSELF
    return None


def _figures(gpu: Readings, usual_mhz: float | None) -> str:
    parts = [text.format(value) for name, text in _FIGURES.items() if (value := gpu.number(name))]
    if brake := gpu.latest("brake"):
        parts.append(f"{brake} slowdown active")
    if seconds := _seconds_too_hot(gpu):
        parts.append(f"{seconds:,.0f} s more of thermal violation between readings")
    return ", ".join(parts) + (f"; its peers run at {usual_mhz:.0f} MHz" if usual_mhz else "")


def throttled(machines: Machines, pattern: str) -> Iterator[Fault]:
    by_model = defaultdict(list)
    for gpu in gpus(machines):
        by_model[gpu.latest("model")].append(gpu)
    for peers in by_model.values():
        free = [gpu for gpu in peers if not gpu.latest("brake") and not _seconds_too_hot(gpu)]
        usual_mhz, usual_w = _usual(free, "sm_clock_mhz"), _usual(peers, "power_limit_w")
        for gpu in peers:
            pace = _share(gpu.number("sm_clock_mhz"), usual_mhz or gpu.number("max_sm_clock_mhz"))
            cause = _cause(gpu, pace, _share(gpu.number("power_limit_w"), usual_w))
            if not cause or cause[0] != pattern:
                continue
            fault = gpu.fault(cause[1], "sm_clock_mhz", _figures(gpu, usual_mhz), cause[2])
            fault.harm = Harm.SPEED
            fault.findings += [
                alarm
                for alarm in machines.on(gpu.machine, "sensor_alarm")
                if alarm.variant == pattern
                and (seconds_apart(alarm, fault.findings[0]) or 0) <= _SENSOR_WITHIN_S
            ]
            yield fault
    yield from diagnosed_faults(machines, pattern, Harm.SPEED)
