"""Hardware faults as samples show them, saved and live."""

import pytest

from gpusleuth.detectors.catalog import Catalog
from gpusleuth.detectors.engine import judge_saved
from gpusleuth.detectors.frames import Telemetry
from gpusleuth.detectors.hardware.arbitration import Ruling, deepen, find_faults
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.node_stage import NodeStage
from gpusleuth.detectors.pattern import Hypothesis
from gpusleuth.detectors.settings import DetectSettings
from gpusleuth.schemas.batch import BatchHeader, Block
from gpusleuth.schemas.notation import source_id
from gpusleuth.schemas.verdict import Culprit
from tests.engine.lines import BUSES, inits, steps, traceback
from tests.engine.support import START_MS, Fleet, alarms, gist

BUSY = {
    **{"model": "H100", "utilization_pct": 99.0, "temperature_c": 61.0, "sm_clock_mhz": 1830.0},
    **{"max_sm_clock_mhz": 1980.0, "power_limit_w": 700.0, "clock_reasons": 0x4, "last_xid": 0},
    **{"pcie_gen": 5, "pcie_max_gen": 5, "pcie_width": 16, "pcie_max_width": 16},
    **{"ecc_uncorrected": 0, "thermal_violation_ns": 0, "pcie_replays": 0, "nvlinks_down": 0},
}
PORT = {"state": "Active", "rate_gbps": 400.0, "link_downed": 0, "symbol_errors": 0}


def block(signal, rows, source=None, minute=None):
    names = {name for row in rows for name in row}
    columns = {name: [row.get(name) for row in rows] for name in names}
    shared = {"source": source, "source_id": source_id(source) if source else 0}
    if minute is not None:
        shared["time_ms"] = START_MS + minute * 60_000
    return Block(signal, columns, shared)


def gpu_rows(odd, nodes=("cn1", "cn2", "cn3"), buses=("43",)):
    return [
        {"node": node, "gpu_index": index, "pci": f"0000:{bus}:00.0"}
        | BUSY
        | (odd if node == "cn2" and bus in buses else {})
        for node in nodes
        for index, bus in enumerate(BUSES)
    ]


def port_rows(odd):
    port = {"device": "mlx5_0", "port": 1} | PORT
    return [
        port | {"node": node} | (odd if node == "cn2" else {}) for node in ("cn1", "cn2", "cn3")
    ]


def in_files(signal, *readings):
    return [block(signal, rows, f"f{n}", 5 * n) for n, rows in enumerate(readings)]


def judge(blocks):
    return judge_saved([[each] for each in blocks], DetectSettings(), "c")


def found(blocks):
    return [(v.pattern, v.culprits[0].node, v.culprits[0].pci) for v in alarms(judge(blocks))]


@pytest.mark.parametrize(
    ("odd", "pattern"),
    [
        ({"clock_reasons": 0x48, "sm_clock_mhz": 600.0}, "thermal_throttle"),
        (
            {"clock_reasons": None, "sm_clock_mhz": 1100.0, "temperature_c": 89.0},
            "thermal_throttle",
        ),
        ({"thermal_violation_ns": 200 * 10**9, "sm_clock_mhz": 1600.0}, "thermal_throttle"),
        ({"clock_reasons": 0x88, "sm_clock_mhz": 495.0}, "power_throttle"),
        ({"power_limit_w": 300.0, "sm_clock_mhz": 1150.0}, "power_throttle"),
        ({"pcie_width": 4, "utilization_pct": 0.0}, "pcie_degraded"),
        ({"pcie_gen": 1}, "pcie_degraded"),
        ({"pcie_replays": 90_000}, "pcie_aer"),
        ({"ecc_uncorrected": 2}, "hbm_ecc"),
        ({"remap_failed": True}, "hbm_ecc"),
        ({"nvlinks_down": 2}, "nvlink_fault"),
        ({"error": "GPU is lost"}, "gpu_off_bus"),
        ({"error": "GPU requires reset"}, "gpu_fault"),
    ],
)
def test_one_gpu_differs_from_its_peers(odd, pattern):
    files = in_files("gpu_samples", gpu_rows({}), gpu_rows(odd))
    assert found(files) == found(files[::-1]) == [(pattern, "cn2", "0000:43:00.0")]


@pytest.mark.parametrize(
    "odd",
    [
        {"sm_clock_mhz": 1400.0},
        {"pcie_gen": 1, "utilization_pct": 0.0, "sm_clock_mhz": 345.0, "clock_reasons": 0x1},
        {"clock_reasons": 0x20, "sm_clock_mhz": 1815.0},
        {"temperature_c": 86.0},
        {"thermal_violation_ns": 10**13, "pcie_replays": 70_000, "ecc_uncorrected": 3},
        {"remapped_uncorrected": 4, "remap_pending": False},
        {"last_xid": 79},
    ],
)
def test_a_steady_look_alike_is_no_alarm(odd):
    assert found(in_files("gpu_samples", gpu_rows(odd), gpu_rows(odd))) == []


def test_what_every_node_has_is_the_design():
    rows = [
        row | {"pcie_width": 8, "power_limit_w": 400.0, "nvlinks_down": 6} for row in gpu_rows({})
    ]
    assert found(in_files("gpu_samples", rows)) == []


def test_what_all_its_gpus_have_is_the_nodes():
    rows = gpu_rows({"clock_reasons": 0x20, "sm_clock_mhz": 900.0}, buses=BUSES)
    assert found(in_files("gpu_samples", rows)) == [("thermal_throttle", "cn2", None)]


def test_a_gpu_missing_from_the_list():
    rows = [row for row in gpu_rows({}) if (row["node"], row["gpu_index"]) != ("cn2", 1)]
    assert found(in_files("gpu_samples", rows)) == [("gpu_off_bus", "cn2", "0000:43:00.0")]


@pytest.mark.parametrize(
    ("odd", "error", "expected"),
    [
        ({"last_xid": 119}, "RuntimeError: CUDA error: unknown error", ("gpu_fault", True)),
        ({"last_xid": 119}, "KeyError: 'x'", ("rank_crash", False)),
        ({"clock_reasons": 0x40}, "KeyError: 'x'", ("rank_crash", False)),
    ],
)
def test_a_reading_explains_only_a_crash_of_its_own_kind(odd, error, expected):
    lines = inits() + steps() + traceback(error, 5)
    rows = [{"text": text, "position": n, "channel": "job"} for n, text in enumerate(lines)]
    verdict = judge([block("logs", rows, "a.log"), *in_files("gpu_samples", gpu_rows(odd))])[0]
    assert gist(verdict) == (expected[0], [("cn2", 5)], expected[1])


@pytest.mark.parametrize(
    ("before", "after", "patterns"),
    [
        ({"link_downed": 1}, {"link_downed": 7}, ["ib_link_flap"]),
        ({}, {"state": "Down"}, ["ib_link_flap"]),
        ({"symbol_errors": 9}, {"symbol_errors": 30_000}, ["fabric_error"]),
        ({}, {"rate_gbps": 100.0}, ["fabric_error"]),
        ({"link_downed": 40, "symbol_errors": 900}, {"link_downed": 40, "symbol_errors": 903}, []),
        ({"symbol_errors": 30_000}, {"symbol_errors": 0}, []),
    ],
)
def test_ports_are_judged_by_their_change(before, after, patterns):
    files = in_files("port_samples", port_rows(before), port_rows(after))
    assert found(files) == found(files[::-1]) == [(name, "cn2", None) for name in patterns]


def test_a_port_that_is_down_everywhere_is_uncabled():
    assert judge(in_files("port_samples", [r | {"state": "Down"} for r in port_rows({})])) == []


def test_counted_aer_errors_are_a_storm_only_when_they_rise():
    def reading(count):
        return [{"node": "cn2", "pci": "0000:0e:00.0", "aer_corrected": count}]

    assert found(in_files("pci_samples", reading(9000), reading(9002))) == []
    assert found(in_files("pci_samples", reading(2), reading(9000))) == [
        ("pcie_aer", "cn2", "0000:0e:00.0")
    ]


@pytest.mark.parametrize(
    ("name", "text", "patterns"),
    [
        ("PCIe", "Bandwidth from host to GPU 1 is below the minimum", ["pcie_degraded"]),
        ("Page Retirement/Row Remap", "GPU 1 had uncorrectable memory errors", ["hbm_ecc"]),
        ("Targeted Stress", "Clocks are being throttled: thermal slowdown", ["thermal_throttle"]),
        ("Persistence Mode", "Persistence mode for GPU 1 is disabled", []),
    ],
)
def test_a_failed_diagnostic_goes_to_its_pattern(name, text, patterns):
    event = {"node": "cn2", "gpu_index": 1, "kind": "diagnostic", "name": name, "text": text}
    blocks = [block("device_events", [event | {"failed": True}], "diag")]
    assert found(blocks) == [(pattern, "cn2", None) for pattern in patterns]


def test_live_throttling_must_last_and_healthy_samples_send_nothing():
    fleet, delivered = Fleet(("cn2",), restarting=True), []
    deliver = fleet.deliver
    fleet.deliver = lambda batch: (delivered.extend(batch.findings), deliver(batch))

    def sample(seconds, odd):
        for _ in range(seconds):
            fleet.send("cn2", [block("gpu_samples", gpu_rows(odd, ("cn2",)))])
            fleet.wait(1)

    hot = {"clock_reasons": 0x20, "sm_clock_mhz": 900.0, "temperature_c": 88.0}
    sample(25, {})
    delivered.clear()
    sample(3, hot)
    sample(30, {})
    assert (delivered, fleet.verdicts) == ([], [])
    sample(45, hot)
    assert [gist(v) for v in fleet.latest()] == [("thermal_throttle", [("cn2", None)], True)]
    sample(75, {})
    assert [verdict.status for verdict in fleet.latest()] == ["resolved"]


@pytest.mark.parametrize(("slow", "pattern"), [("cn2", "thermal_throttle"), ("cn1", "straggler")])
def test_throttling_explains_a_straggler_on_its_own_node(slow, pattern):
    catalog = Catalog(DetectSettings())
    header = BatchHeader(cluster="c", node="", epoch=0, seq=0, watermark_ms=0, replay="")
    files = in_files("gpu_samples", gpu_rows({"clock_reasons": 0x40}))
    [batch] = NodeStage(DetectSettings()).process(Telemetry.of_blocks(header, files))
    straggler = next(each for each in catalog.patterns if each.id == "straggler")
    ruling = Ruling(straggler, Hypothesis("slow", [Culprit(slow)], [], explains_failure=False))
    faults = find_faults(catalog, Machines(batch.findings))
    assert deepen(ruling, Job("1", 0, [], []), faults).pattern.id == pattern
