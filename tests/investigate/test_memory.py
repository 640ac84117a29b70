"""Repeat offenders, the actions that they raise, and the weekly review."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from gpusleuth.investigate.review import repeat_offenders
from gpusleuth.schemas.codec import own_codec
from gpusleuth.schemas.verdict import Action, Culprit, Scene
from gpusleuth.sql.requests import Mark
from gpusleuth.stream_jobs.escalation import escalate
from tests.engine.lines import xid
from tests.services.processes import wait_until
from tests.store.samples import events, verdict
from tests.stream.support import messages, node_batch, produce, worker_environment

NOW = datetime.now(UTC)
SLOT, OTHER_SLOT = "0000:43:00.0", "0000:9b:00.0"
RESET = Action("reset_gpu", True, "Reset it.", "scontrol update")


def ago(days):
    return NOW - timedelta(days=days)


def fault(days, node="n1", pci=SLOT, **fields):
    known = {"pattern": "hbm_ecc", "action": RESET, "culprits": [Culprit(node, pci=pci)]}
    return verdict(f"{node} {pci} {days}", started_at=ago(days), **known | fields)


def seat(store, serial, days, node="n1"):
    gpu = {"node": node, "pci": SLOT, "serial": serial, "gpu_uuid": f"GPU-{serial}"}
    row = gpu | {"time_ms": round(ago(days).timestamp() * 1000)}
    store.insert_events("gpu_samples", events("gpu_samples", row))


def offenders(reader):
    found = repeat_offenders(reader, time.time_ns() // 10**6)
    return {(each.serial or each.name): each.incidents for each in found}


def test_the_action_rises_from_reset_to_drain_to_replace(store, reader):
    kinds = []
    for days in (40, 9, 5, 1):
        [raised] = escalate(reader, [fault(days)])
        store.insert_verdicts([raised])
        # Work is repeated after a crash, and by then the verdict itself is stored.
        assert escalate(reader, [fault(days)]) == [raised]
        kinds.append(raised.action.kind)
    assert kinds == ["reset_gpu", "reset_gpu", "drain_node", "replace_hardware"]
    assert raised.action.text.startswith("This is incident 3 of this device on n1 in 30 days")
    assert raised.action.command == RESET.command
    assert escalate(reader, [fault(9)]) == [fault(9)]
    assert offenders(reader) == {"n1": 3, f"n1 {SLOT}": 3}


def test_a_gpu_takes_its_record_to_another_node(store, reader):
    seat(store, "A", 20)
    seat(store, "B", 6)
    seat(store, "A", 6, node="n2")
    store.insert_verdicts([fault(12), fault(9)])
    moved, successor = escalate(reader, [fault(1, node="n2"), fault(1)])
    assert moved.action.kind == "replace_hardware"
    assert successor.action.kind == "drain_node"
    assert "incident 3 of n1" in successor.action.text
    store.insert_verdicts([moved, successor])
    assert offenders(reader) == {"A": 3, "n1": 3}


def test_only_a_machines_own_incidents_count(store, reader):
    software = Action("fix_job", False, "Fix it.")
    together = [fault(3), fault(3.001, pci=OTHER_SLOT)]
    broken_job = fault(3.002, job="7", attempt=0, caused_by=together[0].id)
    innocent = [fault(4, action=software), fault(5, replayed=True), fault(6, severity="info")]
    store.insert_verdicts([*together, broken_job, *innocent, fault(7), fault(8, cluster="west")])
    assert offenders(reader) == {"n1": 2, f"n1 {SLOT}": 2}
    reader.write(Mark("default", fault(7).id, "wrong", "", "ada"))
    assert offenders(reader) == {}
    untouched = [broken_job, fault(1, action=software), fault(1, replayed=True)]
    assert escalate(reader, untouched) == untouched
    assert "incident 2 of this device" in escalate(reader, [fault(1)])[0].action.text


def test_the_worker_publishes_the_raised_action(
    store, reader, store_settings, kafka, start_gpusleuth
):
    store.insert_verdicts([fault(days, "gpu-001", cluster="c") for days in (2, 4)])
    worker = start_gpusleuth("stream", env=worker_environment(kafka, store_settings))
    worker.wait_for_output("worker ready")
    batch = node_batch(0, [xid(79)])
    batch["logs"][0] |= {"channel": "kernel", "job": None, "node": "gpu-001"}
    produce(kafka, "telemetry", [own_codec("NodeBatch").encode(batch)])
    sent = own_codec("Verdict").decode(wait_until(lambda: messages(kafka, "verdicts"))[0].value())
    assert (sent["pattern"], sent["action"]["kind"]) == ("gpu_off_bus", "replace_hardware")
    assert reader.verdict(sent["id"]).action.text == sent["action"]["text"]


def test_the_review_adds_up_incidents_and_gpu_hours(store, reader, run):
    def of_job(job, days, scene, **fields):
        times = {"started_at": ago(days), "updated_at": ago(days - 1 / 12)}
        return verdict(job, job=job, attempt=0, scene=scene, **times | fields)

    died = Scene(ranks=64, lost_share=1, stalled_s=600, unsaved_s=1200)
    slow = Scene(ranks=16, lost_share=0.25)
    store.insert_verdicts(
        [
            *(fault(2), fault(3), fault(20)),
            *(of_job(job, 2, died, caused_by=fault(2).id, pattern="hbm_ecc") for job in "ab"),
            of_job("c", 1, slow, pattern="straggler", status="resolved"),
            of_job("d", 1, slow, pattern="straggler"),
            of_job("e", 1, died),
        ]
    )
    last_seen = {"job": "d", "node": "n1", "time_ms": round(ago(0.75).timestamp() * 1000)}
    store.insert_events("gpu_processes", events("gpu_processes", last_seen))
    for id, mark in (("e", "right"), ("e", "wrong"), ("a", "right")):
        reader.write(Mark("default", id, mark, "", "ada"))
    review = json.loads(run("fleet", "--json").stdout)
    names = ("pattern", "incidents", "jobs_hit", "hours_between", "gpu_hours_lost", "precision")
    assert [[each[name] for name in names] for each in review["patterns"]] == [
        ["hbm_ecc", 2, 2, 84, 64, 1],
        ["straggler", 2, 2, 84, pytest.approx(4 * 2 + 4 * 6, abs=0.01), None],
        ["nccl_hang", 0, 0, None, None, 0],
    ]
    told = run("fleet").stdout
    assert "4 incidents, one every 42.0 h, at least 96 GPU-hours lost" in told
    assert f"n1 {SLOT}" in told
