"""What a verdict carries for drawing its incident."""

from gpusleuth.demo.pipeline import INCIDENTS
from gpusleuth.detectors.engine import judge_saved
from gpusleuth.detectors.settings import DetectSettings
from gpusleuth.detectors.stamps import as_datetime
from gpusleuth.detectors.verdicts.revisions import revise
from gpusleuth.schemas.notation import parse_ranks
from gpusleuth.schemas.verdict import NodeRanks, Scene, Wait
from gpusleuth.shippers.saved import SavedFiles
from tests.engine.layouts import Call, as_files, recording
from tests.engine.lines import all_but, inits, steps, timeouts
from tests.store.samples import verdict


def demo(name):
    [folder] = (each for each in INCIDENTS if each.name == name)
    return judge_saved(SavedFiles([folder]).chunks(), DetectSettings(), "default")[0].scene


def test_the_chain_leads_away_from_the_culprit():
    assert [(link.hop, link.ranks, link.awaited) for link in demo("hang").waits] == [
        (1, "0,2", "1"),
        (1, "4", "1"),
        (2, "3", "0"),
        (2, "5", "2"),
    ]


def test_a_hardware_fault_is_told_from_the_last_checkpoint_to_the_end():
    scene = demo("off_bus")
    assert scene.nodes[2] == NodeRanks("gpu-043", "16-23")
    assert [(moment.role, moment.after_s) for moment in scene.timeline] == [
        ("before", -586),
        ("before", 0),
        # The kernel's time is in UTC and the job's has no zone, so they are not compared.
        ("cause", None),
        ("symptom", None),
        ("symptom", 658),
        ("end", None),
    ]
    assert "Xid" in scene.timeline[2].evidence.text
    assert (scene.ranks, scene.lost_share, scene.stalled_s, scene.unsaved_s) == (32, 1, 659, 586)


def test_logs_alone_do_not_say_through_whom_a_rank_waited(diagnose):
    [found] = diagnose({"train.log": [*inits(), *steps(), *timeouts(all_but(5))]})
    assert found.scene.waits == [Wait(0, "0-4,6-7", "", "ALLREDUCE #77")]
    assert found.scene.stalled_s == 11 * 60 + 7


def test_the_same_wait_in_many_groups_is_one_link(diagnose):
    rows = [("tp", list(range(first, first + 8))) for first in range(0, 64, 8)]
    groups = [*rows, *(("dp", list(range(first, 64, 8))) for first in range(8))]
    dumps = {}
    for rank in range(64):
        step = [Call(rank // 8, "all_gather"), Call(8 + rank % 8, "all_reduce")]
        queued, done = (2, 2) if rank == 19 else (3, 2) if rank // 8 == 2 else (4, 3)
        dumps[rank] = recording(groups, rank, (step * 2)[:queued], done)
    [found] = diagnose(as_files(dumps))
    waits = found.scene.waits
    assert [link.hop for link in waits] == [1, 1, 2]
    assert (waits[2].awaited, waits[2].operation[-14:]) == ("16-18,20-23", ", and 6 others")
    assert sorted(r for link in waits for r in parse_ranks(link.ranks)) == all_but(19, world=64)


def test_a_rank_that_is_quoted_for_comparison_is_no_cause(diagnose):
    lines = [
        f"[rank{rank}]: step {step} compute {1.5 if rank == 2 else 1.0} s"
        for step in range(20)
        for rank in range(4)
    ]
    [found] = diagnose({"train.log": lines})
    assert found.scene.busy_s == [1, 1, 1.5, 1]
    assert found.scene.lost_share == 0.33
    roles = {("rank2" in moment.evidence.text, moment.role) for moment in found.scene.timeline}
    assert roles == {(True, "cause"), (False, "peer")}


def test_the_majority_in_a_mismatch_is_no_cause(diagnose):
    groups = [("default_pg", list(range(4)))]
    calls = {rank: [Call(0, "all_reduce", 8 if rank == 2 else 64)] for rank in range(4)}
    [found] = diagnose(as_files({r: recording(groups, r, calls[r], 0) for r in calls}))
    roles = {("on rank 2" in each.evidence.text, each.role) for each in found.scene.timeline}
    assert roles == {(True, "cause"), (False, "peer")}


def test_the_last_step_of_a_progress_bar_is_its_last_state(diagnose):
    bar = "\r".join(f" {n}%|#| {n}/100 [00:10<01:00, 1.00it/s]" for n in (7, 8, 9))
    [found] = diagnose({"train.log": [*inits(), bar, *timeouts(all_but(5))]})
    [step] = (each for each in found.scene.timeline if each.title == "The last step")
    assert "9/100" in step.evidence.text


def test_neither_new_timings_nor_a_later_reading_are_news():
    published = {}
    first = verdict(started_at=as_datetime(1000), scene=Scene(busy_s=[1.0]))
    assert revise(published, [first], 2000) == [first]
    later = verdict(started_at=as_datetime(9000), scene=Scene(busy_s=[1.01]))
    assert revise(published, [later], 9000) == []
    [earlier] = revise(published, [verdict(started_at=as_datetime(500))], 9000)
    assert (earlier.revision, earlier.started_at) == (2, as_datetime(500))
