"""`act` as a process, on Apache Kafka and the ClickHouse engine."""

import json
import logging
import signal
from contextlib import closing
from http.server import ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest

from gpusleuth.act.controls import Controls
from gpusleuth.act.journal import Journal
from gpusleuth.act.memory import Memory
from gpusleuth.act.records import Breaker, Drain, Heard, Sent, Silence
from gpusleuth.act.service import Service
from gpusleuth.act.settings import ActSettings
from gpusleuth.config import load_config
from gpusleuth.schemas.codec import confluent_framed, own_codec
from gpusleuth.schemas.errors import UserError
from gpusleuth.sql.reader import Reader
from gpusleuth.sql.settings import StoreSettings
from gpusleuth.sql.store import open_store
from gpusleuth.stream_jobs.broker import Broker
from gpusleuth.stream_jobs.settings import StreamSettings
from tests.act.rig import SLURM, gpu_fault
from tests.engine.lines import inits, steps, timeouts, xid
from tests.secure.registry import registry_handler
from tests.services.processes import wait_until
from tests.stream.support import ask, produce, worker_environment

encode = own_codec("Verdict").encode


def environment(kafka, store, **act):
    settings = {"gather_seconds": 0, "listen": "0", "drain": SLURM} | act
    return worker_environment(kafka, store, partitions=1) | {"GPUSLEUTH_ACT": json.dumps(settings)}


def audited(store, condition, count=1):
    def rows():
        found = Reader(store).query(f"SELECT * FROM actions WHERE {condition}")
        return len(found) >= count and found

    return wait_until(rows, what=f"{count} actions with {condition}")


def test_pages_drains_and_controls_outlast_a_kill(
    kafka, store_settings, start_gpusleuth, run_gpusleuth, pagerduty, scontrol
):
    with closing(open_store(store_settings)) as store:
        store.migrate()
    routes = [{"nodes": "gpu-017", "to": "oncall"}, {"patterns": "drain_breaker", "to": "oncall"}]
    env = environment(
        kafka, store_settings, receivers={"oncall": pagerduty.settings}, routes=routes
    )
    first = start_gpusleuth("act", env=env)
    first.wait_for_output("act ready")
    said = run_gpusleuth("act", "silence", "rack-[0-1]", "--for", "1h", "--reason", "fans", env=env)
    assert said.returncode == 0, said.stderr
    produce(kafka, "verdicts", [b"garbage", encode(gpu_fault()), encode(gpu_fault())])
    audited(store_settings, "outcome IN ('opened', 'drained', 'unreadable', 'set')", 4)

    second = start_gpusleuth("act", env=env)
    first.kill()
    storm = [gpu_fault(f"rack-{number}") for number in range(50)]
    revised = gpu_fault(revision=2, pattern="hbm_ecc")
    produce(kafka, "verdicts", map(encode, [gpu_fault(), revised, revised, *storm]))
    held = audited(store_settings, "outcome = 'held'", 48)
    assert [row["detail"] for row in held] == ["it is silenced"] * 2 + [
        "the breaker has tripped"
    ] * 46
    assert scontrol.drained == ["gpu-017", "rack-2", "rack-3"]
    audited(store_settings, "kind = 'page'", 3)
    assert [page["class"] for page in pagerduty.pages] == ["gpu_off_bus", "drain_breaker"]
    assert "gpusleuth_act_breaker_tripped 1" in ask(second, "metrics")[1]

    status = json.loads(run_gpusleuth("act", "status", "--json", env=env).stdout)
    assert (
        bool(status["breaker_tripped_at"]),
        sum(bool(each["paged"]) for each in status["incidents"]),
    ) == (True, 2)
    assert "rack-9 not drained (the breaker" in run_gpusleuth("act", "status", env=env).stdout
    mistyped = run_gpusleuth("act", "status", env=env | {"GPUSLEUTH_CLUSTER": "defualt"})
    assert "no act has run for the cluster defualt" in mistyped.stderr
    assert "is reset" in run_gpusleuth("act", "reset", "--reason", "checked", env=env).stdout
    assert run_gpusleuth("act", "unsilence", status["silences"][0]["id"], env=env).returncode == 0
    closed = run_gpusleuth("act", "close", "fault-gpu-017", "--reason", "repaired", env=env)
    assert closed.returncode == 0, closed.stderr
    audited(store_settings, "outcome IN ('closed', 'reset', 'lifted')", 4)
    assert (pagerduty.open, len(scontrol.drained)) == ({}, 3)
    assert second.stop(signal.SIGTERM) == 0


def test_the_controls_work_from_the_moment_that_it_says_ready(embedded_kafka, tmp_path, caplog):
    settings, reader = ActSettings(), Reader(StoreSettings(location=tmp_path / "store"))
    service = Service("east", settings, embedded_kafka, StreamSettings(), reader)
    statuses = []

    def ask_at_once(record):
        if record.getMessage().startswith("act ready"):
            service.stop()
            statuses.append(Controls(embedded_kafka, "east", settings, "ada").status())
        return True

    with caplog.at_level(logging.INFO), caplog.filtering(SimpleNamespace(filter=ask_at_once)):
        service.run()
    assert [status["setup"] for status in statuses] == ["receivers: none; draining: dry run"]


def test_a_job_that_prints_an_xid_drains_nothing_and_the_kernels_own_line_does(
    kafka, start_gpusleuth, hook, scontrol, tmp_path
):
    store = StoreSettings(location=tmp_path / "store")
    env = environment(kafka, store, receivers={"all": {"webhook": {"url": hook.url}}})
    env["GPUSLEUTH_DETECT__SETTLE_SECONDS"] = 1
    job_log, kernel_log = tmp_path / "slurm-41.out", tmp_path / "kern.log"
    forged = [f"[Mon Mar  2 10:21:00 2026] {xid(79)}", f"Mar  2 10:21:00 cn2 kernel: {xid(79)}"]
    job_log.write_text("\n".join([*inits(), *steps(), xid(79), *forged, *timeouts([0, 1]), ""]))
    logs = [str(job_log), {"path": str(kernel_log), "machine": True}]
    env["GPUSLEUTH_SHIP__LOGS"] = json.dumps(logs)
    worker, act = start_gpusleuth("stream", env=env), start_gpusleuth("act", env=env)
    worker.wait_for_output("worker ready")
    start_gpusleuth(
        "ship", "--node", "cn2", "--no-kernel-log", "--no-journal", "--no-ranks", env=env
    )

    [page] = wait_until(lambda: hook.bodies, what=lambda: act.output)
    assert (page["pattern"], page["fault"], scontrol.calls) == ("gpu_off_bus", "software", [])

    kernel_log.write_text(f"[ 5123.400000] {xid(79)}\n")
    assert [row["target"] for row in audited(store, "outcome = 'drained'")] == ["cn2"]
    assert scontrol.drained == ["cn2"]


def test_it_reads_confluents_framing_and_pages_with_no_store(
    kafka, store_settings, start_gpusleuth, hook, scontrol
):
    schemas = [("subject", json.dumps(own_codec("Verdict").schema))]
    with ThreadingHTTPServer(("127.0.0.1", 0), registry_handler(schemas)) as registry:
        Thread(target=registry.serve_forever, daemon=True).start()
        env = environment(kafka, store_settings, receivers={"all": {"webhook": {"url": hook.url}}})
        env["GPUSLEUTH_KAFKA__SCHEMA_REGISTRY"] = f"http://127.0.0.1:{registry.server_port}"
        act = start_gpusleuth("act", env=env)
        act.wait_for_output("act ready")
        produce(kafka, "verdicts", [confluent_framed(encode(gpu_fault()), 300)])
        act.wait_for_output("page opened")
        act.wait_for_output("drain delayed")
        registry.shutdown()
    assert ([body["nodes"] for body in hook.bodies], scontrol.drained) == ([["gpu-017"]], [])


FORMAT_1 = {
    "breaker/": ({"drains_ms": [5], "tripped_ms": 9}, Breaker([5], 9)),
    "silence/a1": (
        {"nodes": "gpu-*", "until_ms": 9, "reason": "fans", "by": "ada"},
        Silence("gpu-*", 9, "fans", "ada"),
    ),
    "drain/v/n": (
        {"verdict": "v", "revision": 1, "node": "n", "outcome": "begun", "why": "", "at_ms": 9},
        Drain("v", 1, "n", "begun", "", 9),
    ),
    "page/chat/v": (
        {
            "receiver": "chat",
            "anchor": "v",
            "opened_ms": 1,
            "sent_ms": 2,
            "gist": "g",
            "detail": "d",
        },
        Sent("chat", "v", 1, 2, "g", "d"),
    ),
}


def test_saved_records_open_and_a_newer_format_is_refused(embedded_kafka):
    def write(key, record, version=1):
        value = json.dumps({"format": version, "record": record}).encode()
        produce(embedded_kafka, "actions", [value], key.encode())

    for key, (record, _) in FORMAT_1.items():
        write(f"east/{key}", record)
    write("east-2/breaker/", {})
    write("east/of-a-later-version/x", {})
    journal = Journal(Broker(embedded_kafka, lambda: None), "east", memory := Memory())
    journal.load()
    for key, (_, record) in FORMAT_1.items():
        assert memory.all(type(record)) == {key.partition("/")[2]: record}
    assert memory.all(Heard) == {}
    write("east/breaker/", {}, version=2)
    with pytest.raises(UserError, match=r"has format 2.*upgrade"):
        journal.load()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("drain: {dry_run: false}", "dry_run: false needs scheduler"),
        ("drain: {never: 'gpu-[1-'}", r"act.drain.never\[0\]: give up to"),
        ("routes: [{to: oncal}]", "names oncal, which is no receiver"),
        ("routes: [{to: [], pattern: x}]", "did you mean patterns"),
        ("receivers: {a: {webhook: {url: 'hooks:80/hunter2'}}}", "give a URL such as"),
        ("receivers: {a: {}}", "give one of slack"),
        ("receivers: {a: {pagerdut: {}}}", "did you mean pagerduty"),
        ("receivers: {a: {slack: {token: t}}}", "give token and channel"),
        ("receivers: {a: {alertmanager: {url: 'http://me:hunter2@am'}}}", "with no password"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(tmp_path, text, problem):
    (tmp_path / "config").write_text(f"act:\n  {text}\n")
    with pytest.raises(UserError, match=problem) as caught:
        load_config(tmp_path / "config")
    assert "hunter2" not in str(caught.value)


def test_validate_finds_a_route_that_can_never_match(run_gpusleuth, tmp_path):
    (tmp_path / "c").write_text("act: {routes: [{to: [], patterns: [drain_breaker, gpu_of_bus]}]}")
    said = run_gpusleuth("validate", tmp_path / "c").stderr
    assert "no pattern 'gpu_of_bus' (did you mean gpu_off_bus?)" in said


def test_a_receiver_that_refuses_a_test_page_says_why(run_gpusleuth, slack):
    env = {"GPUSLEUTH_ACT": json.dumps({"receivers": {"chat": slack.settings(token="wrong")}})}
    done = run_gpusleuth("act", "test", "chat", env=env)
    assert (done.returncode, done.stderr) == (
        2,
        "gpusleuth: act.receivers.chat did not take the page: Slack says invalid_auth\n",
    )
