import json
from datetime import timedelta

import pytest

from gpusleuth.act.records import Heard, Silence
from gpusleuth.schemas.verdict import Action, Evidence
from tests.act.rig import Rig, broken_job, gpu_fault, hang


@pytest.fixture
def rig(pagerduty, slack):
    return Rig(receivers={"oncall": pagerduty.settings, "chat": slack.settings()})


def test_one_page_is_opened_updated_and_resolved_across_restarts(rig, pagerduty, slack):
    first, second = gpu_fault(), gpu_fault(revision=2, summary="Two GPUs fell off the bus")
    for verdicts in ([first, first], [second], [first, second]):
        rig.hear(*verdicts).restart()
    assert (len(pagerduty.requests), len(pagerduty.open), len(slack.requests)) == (1, 1, 2)
    assert slack.shown == [("C-ops", "[CRITICAL] gpu_off_bus: Two GPUs fell off the bus")]

    rig.hear(gpu_fault(revision=3, status="resolved")).restart()
    rig.hear(first, second)
    assert (len(pagerduty.pages), pagerduty.open) == (1, {})
    assert slack.shown == [("C-ops", "[RESOLVED] gpu_off_bus: GPU 3 on gpu-017 fell off the bus")]


@pytest.mark.parametrize(
    "turns",
    [
        [[gpu_fault()], [broken_job()], [broken_job(id="job-42", job="42")]],
        [[broken_job()], [gpu_fault()]],
        [[hang()], [gpu_fault(), broken_job(revision=2)]],
    ],
    ids=["machine first", "job first", "a hang that proves to be the machine's"],
)
def test_a_machine_and_the_jobs_that_it_broke_are_one_page(rig, pagerduty, slack, turns):
    for verdicts in turns:
        rig.hear(*verdicts)
    assert (len(pagerduty.pages), len(slack.messages)) == (1, 1)
    assert [alert["class"] for alert in pagerduty.open.values()] == ["gpu_off_bus"]
    rig.hear(gpu_fault(revision=2, status="resolved"))
    assert pagerduty.open == {}


def test_two_pages_that_prove_to_be_one_incident_are_merged(rig, pagerduty):
    rig.hear(hang()).hear(gpu_fault()).hear(broken_job(revision=2))
    assert list(pagerduty.open) == ["gpusleuth-job-41"]
    assert ("closed", "merged into another page") in rig.audited("page")


def test_a_job_that_loses_its_cause_gets_a_page_of_its_own(rig, pagerduty):
    rig.hear(gpu_fault(), broken_job()).hear(hang(revision=2))
    assert sorted(alert["class"] for alert in pagerduty.open.values()) == [
        "gpu_off_bus",
        "nccl_hang",
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {"replayed": True},
        {"updated_at": None},
        {"updated_at": gpu_fault().updated_at - timedelta(hours=2)},
        {"severity": "info"},
        {"status": "resolved"},
        {"cluster": "west"},
    ],
)
def test_these_page_no_one(rig, pagerduty, slack, changes):
    rig.hear(gpu_fault(**changes))
    assert pagerduty.requests == slack.requests == []


def test_a_late_resolution_still_closes_its_page(rig, pagerduty):
    rig.hear(gpu_fault()).skip(hours=5).hear(gpu_fault(revision=2, status="resolved"))
    assert (len(pagerduty.pages), pagerduty.open) == (1, {})


def test_a_dead_jobs_page_closes_after_a_day_and_a_machines_does_not(rig, pagerduty):
    rig.hear(hang(), gpu_fault("gpu-002")).skip(hours=25)
    assert list(pagerduty.open) == ["gpusleuth-fault-gpu-002"]
    rig.skip(hours=24).hear(hang())
    assert (list(rig.memory.all(Heard)), len(pagerduty.pages)) == (["fault-gpu-002"], 2)


def test_software_goes_to_its_owner_and_hardware_to_operations(pagerduty, slack):
    users = slack.settings(channel="#jobs", owners={"ada": "U-ADA"})
    rig = Rig(
        receivers={"oncall": pagerduty.settings, "ops": slack.settings(), "users": users},
        routes=[
            {"patterns": "loss_spike", "to": []},
            {"fault": "hardware", "severity": "critical", "to": ["oncall", "ops"]},
            {"fault": "hardware", "nodes": "gpu-[001-009]", "to": "ops"},
            {"fault": "software", "to": "users"},
        ],
    )
    printed_xid = {"pattern": "gpu_off_bus", "action": Action("inspect_node", False, "Look.")}
    rig.hear(
        *(hang(), hang(id="2", owner="bob", **printed_xid), hang(id="3", pattern="loss_spike")),
        *(gpu_fault(), *(gpu_fault(node, severity="warning") for node in ("gpu-002", "gpu-020"))),
    )
    assert [alert["source"] for alert in pagerduty.pages] == ["gpu-017"]
    assert sorted((channel, text.split()[0]) for channel, text in slack.shown) == [
        ("C-jobs", "[CRITICAL]"),
        ("C-ops", "[CRITICAL]"),
        ("C-ops", "[WARNING]"),
        ("U-ADA", "[CRITICAL]"),
    ]
    rig.hear(gpu_fault("gpu-002", revision=2))
    assert [alert["source"] for alert in pagerduty.pages] == ["gpu-017", "gpu-002"]


def test_a_silenced_node_pages_only_if_it_is_still_broken_afterwards(rig, pagerduty):
    rig.memory.put("s", Silence("gpu-01*", rig.memory.now_ms() + 7_200_000, "repair", "ada"))
    rig.hear(gpu_fault("gpu-010"), gpu_fault("gpu-011"), gpu_fault("gpu-020"))
    rig.hear(gpu_fault("gpu-010", revision=2, status="resolved"))
    assert [alert["source"] for alert in pagerduty.pages] == ["gpu-020"]
    rig.skip(hours=2)
    assert [alert["source"] for alert in pagerduty.pages] == ["gpu-020", "gpu-011"]


def test_a_service_that_is_down_is_retried_and_holds_up_no_other(rig, pagerduty, slack):
    pagerduty.interruptions = [(503, {}, "")] * 6
    rig.hear(gpu_fault(), then_s=20)
    assert (len(pagerduty.requests), len(slack.messages)) == (4, 1)
    rig.run(60)
    assert len(pagerduty.pages) == 1
    assert [outcome for outcome, _ in rig.audited("page")].count("delayed") == 1


def test_throttling_is_waited_out_as_each_service_asks(rig, pagerduty, slack):
    pagerduty.interruptions, slack.interruptions = (
        [(429, {}, "")],
        [(429, {"Retry-After": "90"}, "")],
    )
    rig.hear(gpu_fault(), then_s=38)
    assert (pagerduty.pages, slack.messages) == ([], {})
    rig.run(60)
    assert (len(pagerduty.pages), slack.messages) == (1, {})
    assert len(rig.run(5) and slack.messages) == 1


def test_a_storm_keeps_to_each_rate_limit_and_the_gravest_go_first(rig, pagerduty, slack):
    warnings = [hang(id=str(number), severity="warning") for number in range(200)]
    rig.hear(*warnings, gpu_fault(), then_s=70)
    assert 100 < len(pagerduty.requests) <= 120
    assert 40 < len(slack.requests) <= 50
    assert pagerduty.pages[0]["severity"] == "critical"


def test_a_refused_page_is_recorded_and_tried_again_only_after_a_restart(rig, pagerduty):
    pagerduty.interruptions = [(400, {}, {"message": "Invalid routing key"})]
    rig.hear(gpu_fault(), then_s=120)
    assert len(pagerduty.requests) == 1
    assert ("failed", "HTTP 400 Invalid routing key") in rig.audited("page")
    rig.restart()
    assert len(rig.run(1) and pagerduty.pages) == 1


def test_a_deleted_slack_message_is_posted_again(rig, slack):
    rig.hear(gpu_fault())
    slack.messages.clear()
    rig.hear(gpu_fault(revision=2))
    assert [channel for channel, _ in slack.shown] == ["C-ops"]


def test_a_jobs_words_stay_text_and_its_secrets_stay_out(rig, pagerduty, slack):
    hostile = "<!channel> <https://x.test|click> \x1b[2J hf_" + "a1B2" * 9 + " " + "x" * 9000
    rig.hear(hang(summary=hostile, evidence=[Evidence(source="log", text=hostile)]))
    [message] = slack.messages.values()
    assert message["text"].startswith("[CRITICAL] nccl_hang: &lt;!channel&gt; &lt;https")
    kinds = {
        part["type"] for block in message["blocks"][0]["elements"] for part in block["elements"]
    }
    assert kinds == {"text"}
    sent = json.dumps([message, pagerduty.pages, rig.audit])
    assert len(pagerduty.pages) == 1
    assert "a1B2" not in sent and "\\u001b" not in sent


def test_a_slack_webhook_posts_only_news(hook):
    rig = Rig(receivers={"chat": {"slack": {"webhook_url": f"{hook.url}/services/T0/B0/x"}}})
    rig.hear(hang()).hear(hang(revision=2)).hear(hang(revision=3, pattern="cuda_oom"))
    rig.hear(hang(revision=4, pattern="cuda_oom", status="resolved"))
    assert [body["text"].partition(": Rank")[0] for body in hook.bodies] == [
        "[CRITICAL] nccl_hang",
        "Update: [CRITICAL] cuda_oom",
        "[RESOLVED] cuda_oom",
    ]


def test_a_webhook_gets_each_change_and_a_repeat_has_the_same_key(hook):
    settings = {"url": f"{hook.url}/in?key=s3cret", "headers": {"Authorization": "Bearer b"}}
    rig = Rig(receivers={"own": {"webhook": settings}})
    hook.interruptions = [(500, {}, "")]
    rig.hear(gpu_fault()).hear(broken_job(owner="ada"))
    rig.hear(gpu_fault(revision=2, status="resolved"))
    assert [body["event"] for body in hook.bodies] == ["opened", "opened", "updated", "closed"]
    keys = [request.headers["Idempotency-Key"] for request in hook.requests]
    assert (keys[0], len(set(keys))) == (keys[1], 3)
    assert {request.headers["Authorization"] for request in hook.requests} == {"Bearer b"}
    told = hook.bodies[2]
    assert (told["nodes"], told["jobs"], told["owners"]) == (["gpu-017"], ["41"], ["ada"])
    assert told["facts"]["drain"] == "gpu-017 would be drained, but this is a dry run"
    assert "s3cret" not in json.dumps(rig.audit)


def test_a_redirect_is_not_followed(hook):
    hook.interruptions = [(307, {"Location": f"{hook.url}/elsewhere"}, "")]
    rig = Rig(receivers={"own": {"webhook": {"url": hook.url}}}).hear(hang())
    assert (len(hook.requests), rig.audited("page")) == (1, [("failed", "HTTP 307")])


def test_the_proxy_of_the_environment_is_used(hook, monkeypatch):
    monkeypatch.setenv("http_proxy", hook.url.replace("//", "//me:p%40ss@"))
    monkeypatch.setenv("no_proxy", "")
    Rig(receivers={"own": {"webhook": {"url": "http://pages.invalid/in"}}}).hear(hang())
    [request] = hook.requests
    assert request.path == "http://pages.invalid/in"
    assert request.headers["Proxy-Authorization"] == "Basic bWU6cEBzcw=="
