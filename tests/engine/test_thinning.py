"""A calm node's rows are thinned, which must hide no fault and invent none."""

import pytest

from gpusleuth.schemas.batch import Block
from tests.engine.support import Fleet
from tests.engine.workload import MS, US, Node, calls, delay, hold, stack, work

GIB = 1 << 30
LOADER = "_try_get_data (torch/utils/data/dataloader.py:1285)", "train (a/train.py:9)"
FAULTS = {
    "cpu_contention": lambda _: [*work(0.5), delay("run_queue", 0.5, "hog", 77), hold(GIB)],
    "dataloader_stall": lambda _: [*work(0.3), stack(*LOADER), hold(GIB)],
    "gpu_memory_leak": lambda second: [*work(), hold(GIB + second * (40 << 20))],
    "gpu_contention": lambda _: [
        *work(0.5, 11 * MS),
        hold(GIB, 45),
        hold(GIB, 50, pid=5, job="other", name="miner"),
    ],
}


@pytest.mark.parametrize("calm_s", [97, 204])
@pytest.mark.parametrize("pattern", FAULTS)
def test_a_fault_after_a_long_calm_is_named(pattern, calm_s):
    node = Node().run(calm_s, [*work(), hold(GIB)])
    assert node.fleet.verdicts == []
    told = node.run(22, FAULTS[pattern]).told()
    assert [(verdict.pattern, verdict.severity) for verdict in told] == [(pattern, "warning")]


def test_the_ticks_that_were_passed_over_do_not_lower_the_baseline():
    (verdict,) = Node().run(200, work()).run(8, FAULTS["cpu_contention"]).told()
    assert "from 100 to 50 calls a second" in verdict.summary


@pytest.mark.parametrize(("pace_s", "phase_s"), [(1, 0), (2, 1), (3, 0), (3, 1), (3, 2)])
def test_sampled_calls_keep_their_baseline_up_whichever_ticks_they_fall_on(pace_s, phase_s):
    def launches(a_second, *more):
        row = calls("cudaLaunchKernel", a_second, 5 * US, estimated=True)
        return lambda second: [*[row] * (second % pace_s == phase_s), hold(GIB), *more]

    node = Node().run(45, launches(40_000)).run(180, launches(20_000))
    starved = launches(10_000, delay("run_queue", 0.5, "hog", 77))
    verdict = node.run(15, starved).told(then=starved)[0]
    assert "from about 20,000 to 10,000 calls a second" in verdict.summary


@pytest.mark.parametrize(
    "sign", [stack(*LOADER), delay("run_queue", 0.3), calls("cudaFree", 1, MS)]
)
def test_waking_up_shows_no_slowdown(sign):
    node = Node()
    for calm_s in (95, 58, 61):
        node.run(calm_s, work()).run(8, [*work(), sign])
    assert [verdict.summary for verdict in node.told() if verdict.confidence == "high"] == []


def _samples(fleet, seconds, **values):
    steady = {"pci": "0000:3b:00.0", "gpu_index": 0, "utilization_pct": 99.0, "clock_reasons": 0}
    steady |= {"sm_clock_mhz": 1980.0, "max_sm_clock_mhz": 1980.0, "ecc_uncorrected": 0}
    for _ in range(seconds):
        fleet.now_ms += 1000
        where = {"source": "nvml", "node": "cn1", "time_ms": fleet.now_ms, "position": fleet.now_ms}
        fleet.send("cn1", [Block.of_rows("gpu_samples", [steady | values], where)])


@pytest.mark.parametrize(
    ("pattern", "values", "within_s"),
    [
        ("hbm_ecc", {"ecc_uncorrected": 2}, 8),
        ("thermal_throttle", {"clock_reasons": 0x40, "sm_clock_mhz": 600.0}, 30),
    ],
)
def test_a_steady_gpu_is_heard_as_soon_as_it_changes(pattern, values, within_s):
    fleet = Fleet(["cn1"])
    _samples(fleet, 150)
    assert fleet.verdicts == []
    _samples(fleet, within_s, **values)
    assert [verdict.pattern for verdict in fleet.latest()] == [pattern]
