from datetime import timedelta

import pytest

from gpusleuth.act.records import Breaker, Dismissal, Drain, Silence
from gpusleuth.schemas.verdict import Culprit, Evidence
from tests.act.rig import SLURM, Rig, broken_job, gpu_fault, hang

NOW = gpu_fault().updated_at


def storm(count=50):
    return [gpu_fault(f"gpu-{number:03}") for number in range(count)]


def test_a_node_is_drained_once_and_stays_up_when_a_person_resumes_it(scontrol):
    rig = Rig(drain=SLURM).hear(gpu_fault(), broken_job())
    assert scontrol.calls[1:] == [
        ["update", "NodeName=gpu-017", "State=DRAIN", "Reason=gpusleuth: gpu_off_bus fault-gpu-017"]
    ]
    assert rig.audited("drain") == [("begun", ""), ("drained", "")]
    scontrol.describe("gpu-017", "State=IDLE")
    rig.restart()
    rig.hear(gpu_fault(), gpu_fault(revision=2), broken_job(revision=2))
    assert scontrol.drained == ["gpu-017"]


def test_fifty_drains_in_a_minute_trip_a_breaker_that_only_a_person_resets(scontrol, pagerduty):
    routes = [{"patterns": "drain_breaker", "to": "oncall"}]
    rig = Rig(drain=SLURM, receivers={"oncall": pagerduty.settings}, routes=routes)
    for verdict in storm():
        rig.hear(verdict, then_s=1)
    assert scontrol.drained == ["gpu-000", "gpu-001", "gpu-002"]
    assert rig.audited("drain").count(("held", "the breaker has tripped")) == 47
    assert [alert["class"] for alert in pagerduty.open.values()] == ["drain_breaker"]

    rig.restart()
    rig.skip(hours=72).hear(gpu_fault("gpu-100", updated_at=rig.now))
    assert (len(scontrol.drained), len(pagerduty.pages)) == (3, 1)

    rig.memory.put("", Breaker())
    rig.run(5).hear(gpu_fault("gpu-101", updated_at=rig.now))
    assert (scontrol.drained[3:], pagerduty.open) == (["gpu-101"], {})


def test_the_cap_counts_across_restarts_and_only_within_its_window(scontrol):
    rig = Rig(drain=SLURM | {"most_nodes": 2}).hear(*storm(2)).skip(hours=1)
    for node in "abc":
        rig.hear(gpu_fault(node, updated_at=rig.now)).restart()
    assert scontrol.drained == ["gpu-000", "gpu-001", "a", "b"]
    assert rig.memory.breaker.tripped_ms


def test_a_dry_run_changes_nothing_even_once_draining_is_switched_on(scontrol):
    rig = Rig(drain={"scheduler": "slurm"}).hear(*storm(5))
    would_trip = [("dry_run", "the breaker would have tripped")]
    assert rig.audited("drain") == [("dry_run", "")] * 3 + would_trip * 2
    rig.restart(drain=SLURM)
    rig.hear(*storm(5))
    assert (scontrol.drained, rig.memory.breaker) == ([], Breaker())


@pytest.mark.parametrize(
    ("verdict", "why"),
    [
        (gpu_fault(confidence="medium"), "the confidence is medium"),
        (gpu_fault(trusted=False, job="41"), "no record of the machine's own shows the fault"),
        (broken_job(), "only the job's failure makes it sure"),
        (gpu_fault(updated_at=NOW - timedelta(minutes=30)), "the verdict is stale"),
        (gpu_fault(updated_at=NOW + timedelta(minutes=45)), "the verdict is stale"),
        (
            gpu_fault(evidence=[Evidence(source="k", text="", time=NOW - timedelta(days=2))]),
            "its evidence is over a day old",
        ),
        (gpu_fault("login-2"), "act.drain.never names it"),
        (gpu_fault("GPU-900"), "act.drain.never names it"),
        (gpu_fault("gpu-500"), "it is silenced"),
        *(
            (gpu_fault(name), "that is no plain host name")
            for name in ("ALL", "gpu-[001-400]", "a,b", "-h", "a; reboot", "$(id)", "a\n", "../a")
        ),
        (gpu_fault(replayed=True), None),
        (gpu_fault(status="resolved"), None),
        (gpu_fault(cluster="west"), None),
        (gpu_fault(culprits=[Culprit(rank=3)]), None),
        (hang(), None),
    ],
)
def test_these_never_reach_the_scheduler(scontrol, verdict, why):
    rig = Rig(drain=SLURM | {"never": ["login-*.corp.test", "gpu-[900-910].corp.test"]})
    rig.memory.put("s", Silence("gpu-500", rig.memory.now_ms() + 60_000, "repair", "ada"))
    rig.hear(verdict).run(60)
    assert (scontrol.calls, rig.audited("drain")) == ([], [("held", why)] if why else [])


def test_a_jobs_failure_does_not_make_a_machines_weak_sign_a_drain(scontrol):
    rig = Rig(drain=SLURM).hear(gpu_fault(confidence="medium"), broken_job())
    assert scontrol.calls == []
    rig.hear(gpu_fault(revision=2))
    assert scontrol.drained == ["gpu-017"]


def test_an_incident_that_a_person_closed_pages_and_drains_no_more(scontrol, pagerduty):
    rig = Rig(drain=SLURM, receivers={"oncall": pagerduty.settings})
    rig.hear(gpu_fault(confidence="medium")).memory.put("fault-gpu-017", Dismissal("ada"))
    rig.run(5).restart()
    rig.hear(gpu_fault(revision=2), broken_job())
    assert (len(pagerduty.pages), pagerduty.open, scontrol.calls) == (1, {}, [])


def test_a_verdict_that_is_marked_wrong_drains_nothing(scontrol):
    rig = Rig(drain=SLURM)
    rig.marked_wrong.add("fault-gpu-017")
    assert rig.hear(gpu_fault()).audited("drain") == [("held", "the verdict is marked wrong")]
    assert scontrol.drained == []


@pytest.mark.parametrize(
    ("description", "outcome"),
    [
        ("AvailableFeatures=h100,gpusleuth_no_drain\n State=IDLE", "held"),
        ("State=IDLE+MAINTENANCE+RESERVED", "held"),
        ("State=IDLE+DRAIN\n Reason=new fan State=IDLE [ada@2026-03-02T10:00:00]", "drained"),
    ],
)
def test_what_slurm_knows_of_a_node_is_respected(scontrol, description, outcome):
    scontrol.describe("gpu-017", description)
    [(found, _)] = Rig(drain=SLURM).hear(gpu_fault()).audited("drain")
    assert (found, scontrol.drained) == (outcome, [])


def test_a_node_that_slurm_does_not_know_holds_up_no_other(scontrol):
    rig = Rig(drain=SLURM).hear(gpu_fault("unknown-1"), gpu_fault())
    assert rig.audited("drain")[0] == ("failed", "scontrol: Node unknown-1 not found")
    assert scontrol.drained == ["gpu-017"]


@pytest.mark.parametrize(("down_hours", "drained"), [(0.05, ["gpu-017"]), (0.5, [])])
def test_a_controller_that_is_down_is_retried_until_the_verdict_is_stale(
    scontrol, down_hours, drained
):
    (scontrol.folder / "down").touch()
    rig = Rig(drain=SLURM).hear(gpu_fault(), then_s=2)
    (scontrol.folder / "down").unlink()
    rig.skip(down_hours)
    assert (scontrol.drained, rig.audited("drain")[0][0]) == (drained, "delayed")


def test_a_crash_in_mid_drain_neither_repeats_it_nor_counts_it_twice(scontrol):
    rig = Rig(drain=SLURM).hear(gpu_fault(), then_s=0)
    while not scontrol.drained:
        rig.turn()
    rig.restart()
    assert [drain.outcome for drain in rig.memory.all(Drain).values()] == ["begun"]
    assert rig.run(5).audited("drain")[-1] == ("drained", "")
    assert (len(scontrol.drained), len(rig.memory.breaker.drains_ms)) == (1, 1)


def test_a_verdict_that_is_withdrawn_during_the_look_drains_nothing(scontrol):
    rig = Rig(drain=SLURM).hear(gpu_fault(), then_s=0)
    rig.turn()
    rig.hear(gpu_fault(revision=2, status="resolved"))
    assert (len(scontrol.calls), scontrol.drained) == (1, [])


def in_kubernetes(api, **more):
    access = {"url": api.url, "token": "t"}
    return Rig(drain={"scheduler": "kubernetes", "dry_run": False, "kubernetes": access} | more)


def pod(name, gpus=1, owner="Job"):
    metadata = {"name": name, "namespace": "ml", "uid": name, "ownerReferences": [{"kind": owner}]}
    container = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": str(gpus)}}}
    return {"metadata": metadata, "spec": {"containers": [container]}}


def test_kubernetes_nodes_are_found_by_their_short_names_and_may_opt_out(kubernetes):
    for name in ("a", "b.ec2.internal", "d.east", "d.west"):
        kubernetes.add_node(name)
    kubernetes.add_node("c", {"gpusleuth/drain": "false"})
    kubernetes.pods = [pod("trainer")]
    rig = in_kubernetes(kubernetes).hear(*map(gpu_fault, "abcd"))
    assert (kubernetes.cordoned, len(kubernetes.pods)) == (["a", "b.ec2.internal"], 1)
    assert rig.audited("drain")[-2:] == [
        ("held", "it has the label gpusleuth/drain=false"),
        ("failed", "Kubernetes has 2 nodes named d"),
    ]


def test_eviction_spares_what_holds_no_gpu_and_what_a_budget_protects(kubernetes):
    kubernetes.add_node("a")
    kubernetes.pods = [pod("trainer"), pod("web", 0), pod("agent", owner="DaemonSet"), pod("llm")]
    kubernetes.protected = {"llm"}
    rig = in_kubernetes(kubernetes, evict=True).hear(gpu_fault("a"))
    assert [each["metadata"]["name"] for each in kubernetes.pods] == ["web", "agent", "llm"]
    assert rig.audited("drain")[-1][1] == "pods evicted: 1; kept by a disruption budget: ml/llm"


def test_a_label_that_is_set_between_the_look_and_the_cordon_counts(kubernetes):
    kubernetes.add_node("a")
    rig = in_kubernetes(kubernetes).hear(gpu_fault("a"), then_s=0)
    rig.turn()
    opt_out = {"resourceVersion": "8", "labels": {"gpusleuth/drain": "false"}}
    kubernetes.nodes["a"]["metadata"] |= opt_out
    assert rig.run(10).audited("drain")[-1][0] == "held"
    assert kubernetes.cordoned == []


def test_a_dry_run_only_reads_from_kubernetes(kubernetes):
    kubernetes.add_node("a")
    rig = in_kubernetes(kubernetes, dry_run=True, evict=True).hear(gpu_fault("a"))
    assert [request.method for request in kubernetes.requests] == ["GET"]
    assert rig.audited("drain") == [("dry_run", "")]
