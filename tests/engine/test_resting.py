"""What has gone quiet is kept packed, and is whole when it is needed again."""

import pytest

from gpusleuth.detectors import job_stage, node_stage
from tests.engine.lines import all_but, inits, steps, timeouts, xid
from tests.engine.support import Fleet, gist


@pytest.fixture(params=[False, True], ids=["steady", "restored after every message"])
def fleet(request, monkeypatch):
    for name in ("_EXPIRE_EVERY_MS", "_PACK_AFTER_MS"):
        monkeypatch.setattr(job_stage, name, 4000)
    monkeypatch.setattr(node_stage, "_SWEEP_EVERY_MS", 4000)
    fleet = Fleet(restarting=request.param)
    fleet.log("cn1", inits() + steps(count=200))
    fleet.wait(20)
    return fleet


def test_a_quiet_job_is_packed_in_both_stages(fleet):
    for stage, word in zip(fleet.stages, (b"log_metrics", b"ncclCommInitRank"), strict=True):
        assert word not in stage.snapshot()
    fleet.log("cn1", [*inits(), *steps(201)])
    for stage, word in zip(fleet.stages, (b"log_metrics", b"ncclCommInitRank"), strict=True):
        assert word in stage.snapshot()


def test_its_ranks_keep_their_nodes(fleet):
    fleet.log("cn1", timeouts(all_but(6)))
    fleet.wait(10)
    assert list(map(gist, fleet.verdicts)) == [("nccl_hang", [("cn2", 6)], False)]


def test_its_loss_is_judged_against_the_steps_before_the_rest(fleet):
    fleet.log("cn1", [line.replace("loss 2.", "loss 29.") for line in steps(201, 30)])
    fleet.wait(10)
    assert [verdict.pattern for verdict in fleet.latest()] == ["loss_spike"]


def test_a_machines_news_wakes_the_job_that_it_explains(fleet):
    fleet.log("cn1", timeouts(all_but(5)))
    failed_ms = fleet.now_ms
    fleet.wait(140)
    fleet.log("cn2", [xid(79)], "/dev/kmsg", channel="kernel", node="cn2", time_ms=failed_ms)
    fleet.wait(20)
    [of_job] = (verdict for verdict in fleet.latest() if verdict.job)
    assert gist(of_job) == ("gpu_off_bus", [("cn2", 5)], True)
