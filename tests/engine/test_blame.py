"""The kinds of stall that NCCL's dumps tell apart."""

import pytest

from gpusleuth.detectors.dumps.deadlocks import circle_in
from gpusleuth.detectors.dumps.mismatches import mismatches_in
from gpusleuth.detectors.dumps.wait_graph import WaitGraph
from gpusleuth.schemas.findings import RankSnapshot
from tests.engine.layouts import Call, as_files, recording
from tests.engine.lines import steps, timeouts

GRADIENTS, LOSS = Call(0, "all_reduce", 4096), Call(0, "all_reduce", 1)
WEIGHTS = Call(0, "_all_gather_base", 512)
STEP = [WEIGHTS, GRADIENTS, LOSS]
EARLIER = STEP * 3
LARGE_WORLD = 32_768


def dumps(*pending, earlier=EARLIER):
    """Every rank finished the same calls, and then queued its own. None leaves no dump."""
    groups = [(label, list(range(len(pending)))) for label in ("default_pg", "second")]
    return as_files(
        {
            rank: recording(groups, rank, earlier + calls, len(earlier))
            for rank, calls in enumerate(pending)
            if calls is not None
        }
    )


def blamed(verdict):
    return verdict.pattern, [culprit.rank for culprit in verdict.culprits]


def quoted(verdict):
    return "\n".join(cited.text for cited in verdict.evidence)


def test_an_absent_rank_is_shown_with_its_last_frames(diagnose):
    [verdict] = diagnose(dumps(STEP, [], STEP))
    assert blamed(verdict) == ("nccl_hang", [1])
    assert "all_reduce #9 of group 0 (default_pg), from train_step (train.py:8)" in quoted(verdict)


@pytest.mark.parametrize(
    ("odd", "shown"),
    [
        (Call(0, "broadcast", 512), "broadcast of 512 Float elements"),
        (Call(0, "_all_gather_base", 500), "_all_gather_base of 500 Float elements"),
        (Call(0, "_all_gather_base", 512, dtype="Half"), "_all_gather_base of 512 Half elements"),
    ],
)
def test_the_odd_call_is_shown_beside_the_usual_one(diagnose, odd, shown):
    [verdict] = diagnose(dumps([odd], *[[WEIGHTS]] * 3))
    assert blamed(verdict) == ("collective_mismatch", [0])
    assert f"on rank 0: {shown}" in verdict.evidence[0].text
    assert "on ranks 1-3: _all_gather_base of 512 Float elements" in verdict.evidence[1].text


@pytest.mark.parametrize(("calls", "slip"), [(STEP[1:], "skipped"), ([LOSS, *STEP], "added")])
def test_a_rank_that_is_out_of_step(diagnose, calls, slip):
    [verdict] = diagnose(dumps(STEP * 2, STEP * 2, calls + STEP))
    assert blamed(verdict) == ("collective_mismatch", [2])
    assert "as #10 " in verdict.summary and f"{slip} a call" in verdict.summary


@pytest.mark.parametrize(("earlier", "ranks"), [(EARLIER, [1]), ([], [])])
def test_of_two_ranks_only_earlier_steps_tell_the_odd_one(diagnose, earlier, ranks):
    [verdict] = diagnose(dumps([WEIGHTS], [LOSS], earlier=earlier))
    assert blamed(verdict) == ("collective_mismatch", ranks)


@pytest.mark.parametrize("name", ["all_to_all", "gather", "scatter"])
def test_everyone_arrived_with_sizes_that_may_differ(diagnose, name):
    files = dumps(*([Call(0, name, size)] for size in (8, 8, 8, 0)))
    [verdict] = diagnose(files | {"a.log": timeouts(range(4))})
    assert blamed(verdict) == ("nccl_hang", [])
    assert "Every member entered" in verdict.summary and "network" in verdict.summary


def test_a_mismatch_that_the_job_outlived_is_no_verdict(diagnose):
    assert diagnose(dumps([LOSS], STEP, STEP) | {"a.log": steps()}) == []


def test_the_rank_that_calls_two_groups_the_other_way_round(diagnose):
    both = [LOSS, Call(1, "all_reduce")]
    [verdict] = diagnose(dumps(both, both, both[::-1], both))
    assert blamed(verdict) == ("nccl_hang", [2])
    assert verdict.summary.startswith("Deadlock") and verdict.action.kind == "fix_job"


def test_two_ranks_that_both_receive(diagnose):
    [verdict] = diagnose(dumps([Call(1, "recv", peer=1)], [Call(1, "recv", peer=0)], STEP))
    assert blamed(verdict) == ("nccl_hang", [])
    assert "Deadlock: rank 0 waits in recv from rank 1" in verdict.summary


def test_a_transfer_with_both_ends_posted_is_no_deadlock(diagnose):
    files = dumps([Call(1, "send", peer=1)], [Call(1, "recv", peer=0)], STEP)
    [verdict] = diagnose(files | {"a.log": timeouts(range(3))})
    assert blamed(verdict) == ("nccl_hang", [])
    assert "both entered send to rank 1" in verdict.summary


def counters(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E302 10:15:00.1 ProcessGroupNCCL.cpp:1753] [PG ID 0 PG GUID 0(default_pg)"
        f" Rank {rank}] Received a dump signal due to a collective timeout from rank 0 and we will"
        f" try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, last completed"
        f" NCCL work: {completed}."
    )


def test_the_watchdogs_counters_stand_in_for_missing_dumps(diagnose):
    log = [*timeouts([0, 1]), counters(2, 12, 9), counters(3, 9, 9)]
    [verdict] = diagnose(dumps(STEP, STEP, None, None, None) | {"a.log": log})
    assert blamed(verdict) == ("nccl_hang", [3])
    assert "Last enqueued NCCL work: 9" in quoted(verdict)


def test_the_graph_stays_linear_when_every_rank_waits_somewhere_else():
    def snapshot(rank):
        members = f"0-{LARGE_WORLD - 1}"
        group = {"group": "0", "description": None, "members": members}
        call = {"group": "0", "name": "all_reduce", "seq": rank + 1, "is_p2p": False}
        call |= {"finished": False, "input_sizes": None, "dtypes": None}
        progress = group | {"enqueued": rank + 1, "started": None, "completed": rank}
        return RankSnapshot({"backend": "nccl", "version": "2.10"}, [progress], [call])

    graph = WaitGraph({rank: snapshot(rank) for rank in range(LARGE_WORLD)}, LARGE_WORLD)
    assert sum(len(wait.absent) for wait in graph.waits) == LARGE_WORLD - 1
    assert (circle_in(graph), mismatches_in(graph), graph.stalled().keys()) == ([], [], {0})


@pytest.mark.parametrize(("code", "ranks"), [(-9, [3, 4]), (-15, [])])
def test_several_missing_dumps_tell_only_of_ranks_that_had_to_be_killed(diagnose, code, ranks):
    log = timeouts(range(3))
    for rank in (3, 4):
        log += [
            f"W0302 10:21:09.000000 7 api.py:900] Sending process 7{rank} closing signal SIGTERM"
        ]
    for rank in (3, 4):
        log += [
            f"[{rank}]:",
            "  time      : 2026-03-02_10:21:40",
            "  host      : cn1",
            f"  rank      : {rank} (local_rank: {rank})",
            f"  exitcode  : {code} (pid: 7{rank})",
        ]
    [verdict] = diagnose(dumps(STEP, STEP, STEP, None, None) | {"a.log": log})
    assert blamed(verdict) == ("nccl_hang", ranks)
