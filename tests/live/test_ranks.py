"""Real processes under the real hook. `make test-torch` does the same with real PyTorch."""

import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from gpusleuth.shippers.hook import sitecustomize
from gpusleuth.shippers.live.ranks import finder, naming, sampler, source, stalls
from gpusleuth.shippers.live.ranks.page import Page, checked_members
from tests.live.helpers import dump, needs_root, pick
from tests.services.processes import wait_until


class Node:
    def __init__(self, ship, folder):
        self.ship, self.folder, self.job = ship, folder, uuid.uuid4().hex
        self.children = []

    def start(self, command, stdout=None, **variables):
        env = {"TORCHELASTIC_RUN_ID": self.job} | variables
        child = subprocess.Popen(command, env=env, stdout=stdout, start_new_session=True)
        self.children.append(child)
        return child

    def start_hooked(self, *wrapper, **options):
        self.count(5, 5, 4)
        script = Path(__file__).with_name("fake_torch.py")
        hook = str(Path(sitecustomize.__file__).parent)
        command = [*wrapper, sys.executable, script, self.folder / "s"]
        return self.start(command, PYTHONPATH=hook, **options)

    def count(self, collectives, enqueued, completed):
        state = {"collectives": collectives, "enqueued": enqueued, "completed": completed}
        (self.folder / "draft").write_text(json.dumps(state))
        (self.folder / "draft").replace(self.folder / "s")

    def rows(self, signal):
        return [row for row in self.ship.rows(signal) if row["job"] == self.job]

    def wait_for(self, signal, /, **wanted):
        def found():
            self.ship.tick()
            return [row for row in self.rows(signal) if wanted.items() <= row.items()]

        return wait_until(found, 30, lambda: f"{wanted} in {self.rows(signal)[-3:]}")[-1]


@pytest.fixture
def node(ship, tmp_path, monkeypatch):
    # Other people's jobs on this machine are none of the test's business.
    examine = finder.Finder._examine
    node = Node(ship, tmp_path)

    def examine_ours(self, process):
        is_ours = os.getsid(process.pid) in [child.pid for child in node.children]
        return is_ours and examine(self, process)

    monkeypatch.setattr(finder.Finder, "_examine", examine_ours)
    monkeypatch.setattr(source, "SCAN_S", 0.1)
    monkeypatch.setattr(naming, "telling_cgroup", lambda _: "/")
    ship.start(ranks=True, logs=[f"{tmp_path}/{{job}}/*.log"])
    yield node
    for child in node.children:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def test_a_hooked_rank_from_start_to_end(node):
    rank = node.start_hooked()  # like Ray's, it has no RANK when it starts
    row = node.wait_for("progress", enqueued=5)
    assert pick([row], "source", "source_id", "node", "attempt", "rank", "pid") == [
        ("progress", 0, "n1", 0, 2, rank.pid)
    ]
    assert pick([row], "group", "members", "completed") == [("0", "0-3", 4)]
    node.count(5, 900, 899)  # the status now holds the number of a send
    node.wait_for("progress", enqueued=None, completed=None)
    rank.send_signal(signal.SIGSTOP)
    node.wait_for("process_events", kind="stopped", world_size=4)
    rank.send_signal(signal.SIGCONT)
    node.count(6, 6, 6)
    node.wait_for("progress", enqueued=6)
    (node.folder / "s").unlink()
    node.wait_for("process_events", kind="exited", exit_code=3, signal=None)
    assert pick(node.rows("process_events"), "kind", "pid") == [
        (kind, rank.pid) for kind in ("running", "stopped", "running", "exited")
    ]


@needs_root
def test_a_rank_in_a_container_is_reported_under_its_host_pid(node):
    unshare = ["/usr/bin/unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this machine gives no namespaces")
    node.start_hooked(*unshare)
    pid = node.wait_for("progress", enqueued=5)["pid"]
    assert f"NSpid:\t{pid}\t1\n" in Path(f"/proc/{pid}/status").read_text()


def test_a_stall_is_sampled(node, monkeypatch):
    monkeypatch.setattr(stalls, "_STILL_AT_START_S", 0.3)
    (node.folder / "dump").write_bytes(dump(5))
    rank = node.start_hooked()
    assert node.wait_for("dumps", source="flight-recorder/rank 2", rank=2)["entries"] == 5
    assert node.wait_for("stacks", source="py-spy", pid=rank.pid)["frames"].startswith("train (")
    assert len(node.rows("stacks")) == 1


def test_a_missing_py_spy_and_a_bad_dump_are_each_reported_once(node, monkeypatch):
    monkeypatch.setattr(stalls, "_STILL_AT_START_S", 0.3)
    monkeypatch.setattr(sampler, "_py_spy", lambda: None)
    (node.folder / "dump").write_bytes(b"nonsense")
    node.start_hooked()

    def troubles():
        node.ship.tick()
        found = pick(node.ship.troubles(), "source", "state")
        return sorted(each for each in found if each[0] in ("py-spy", "flight-recorder"))

    wait_until(lambda: len(troubles()) > 1)
    assert troubles() == [("flight-recorder", "failing"), ("py-spy", "missing")]


def test_a_job_with_no_run_id_is_named_like_its_log(node):
    (node.folder / node.job).mkdir()
    with (node.folder / node.job / "out.log").open("w") as log:
        node.start_hooked(stdout=log, TORCHELASTIC_RUN_ID="none")
    assert node.wait_for("progress")["rank"] == 2


def test_only_the_rank_of_an_unhooked_tree_is_reported_and_a_dead_one_is_repeated(node):
    (node.folder / "libtorch.so").write_text("x")
    (node.folder / "rank.py").write_text(
        "import mmap, os, sys, time\n"
        "time.sleep(1)\n"  # the finder has passed it over by the time it forks
        "library = mmap.mmap(os.open(sys.path[0] + '/libtorch.so', os.O_RDWR), 1)\n"
        "if os.fork(): print(os.getpid(), flush=True)\n"
        "time.sleep(100)\n"
    )
    command = ["/bin/sh", "-c", '"$0" "$1"; :', sys.executable, node.folder / "rank.py"]
    shell = node.start(command, subprocess.PIPE, SLURM_PROCID="1", SLURM_NTASKS="4", KEY="secret")
    with shell.stdout:
        pid = int(shell.stdout.readline())
    hooked = node.start_hooked()
    node.wait_for("process_events", rank=1, pid=pid, world_size=4)
    node.wait_for("progress", rank=2)
    hooked.kill()
    node.wait_for("process_events", kind="exited", signal=signal.SIGKILL)
    assert pick(node.ship.tick("progress"), "rank", "enqueued") == [(2, 5)]
    assert set(pick(node.rows("process_events"), "pid")) == {pid, hooked.pid}
    assert "secret" not in str(node.ship.batches)


@pytest.mark.parametrize("content", [b"", b"\xff" * 100, b"\0" * 100])
def test_a_page_of_nonsense_gives_nothing(tmp_path, content):
    (tmp_path / "page").write_bytes(content)
    page = Page(os.open(tmp_path / "page", os.O_RDWR))
    assert (page.report(), page.dump(b"12345678")) == (None, None)


def test_members_that_make_no_sense_are_unknown():
    assert checked_members("0-7,16,9") == "0-7,16,9"
    for text in ("", "7-0", "a", "0-9999999", "0-999999,0-999999"):
        assert checked_members(text) is None


UID, CONTAINER = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0", "ab" * 32
ARRAY = {"SLURM_ARRAY_JOB_ID": "80", "SLURM_ARRAY_TASK_ID": "4"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "run7", "TORCHELASTIC_RESTART_COUNT": "1"}
SYSTEMD_POD = f"/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/crio-{CONTAINER}.scope"


@pytest.mark.parametrize(
    ("cgroup", "variables", "job", "attempt"),
    [
        ("0::/system.slice/slurmstepd.scope/job_81/step_0/user", {"SLURM_JOB_ID": "9"}, "81", 0),
        ("4:cpuset:/slurm/uid_1000/job_81/step_0\n0::/", TORCHRUN, "81", 1),
        ("4:cpuset:/slurm/uid_1000/job_81/step_0", ARRAY, "80_4", 0),
        ("0::/user.slice/slurm/uid_1000/job_81", TORCHRUN, "run7", 1),
        (f"0::/kubepods/burstable/pod{UID}/{CONTAINER}", TORCHRUN, "ml/llama", 2),
        (f"0::{SYSTEMD_POD}", {}, "ml/llama", 2),
        ("0::/", {"RAY_JOB_ID": "02000000"}, "ray-02000000", 0),
        ("0::/", {"MASTER_ADDR": "gpu-7", "MASTER_PORT": "29500"}, "gpu-7:29500", 0),
        ("0::/", {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}, "n1:29500", 0),
        ("", {}, "n1:pid44", 0),
    ],
)
def test_job_names(cgroup, variables, job, attempt, tmp_path, monkeypatch):
    monkeypatch.setattr(naming, "KUBELET_LOGS", tmp_path)
    log = tmp_path / f"pods/ml_llama-worker-3_{UID}/pytorch/2.log"
    log.parent.mkdir(parents=True)
    log.touch()
    path = naming.telling_cgroup(cgroup) or ""
    assert naming.job_of(path, variables, {}, node="n1", parent=44) == {
        "job": job,
        "attempt": attempt,
    }


def test_torchruns_rank_beats_slurms_and_nonsense_is_no_rank():
    assert naming.layout({"SLURM_PROCID": "1", "RANK": "9", "WORLD_SIZE": "16"})["rank"] == 9
    assert naming.layout({"RANK": "-1", "PMI_RANK": "9999999"}) == {}


def sampled_at(counter_at, seconds):
    clock = stalls.StallClock(0)
    return [now for now in range(seconds) if clock.is_due(counter_at(now), now)]


def test_sampling_follows_the_rhythm_and_backs_off():
    assert sampled_at(lambda now: min(now, 10), 130) == [13, 28, 58, 118]
    assert sampled_at(lambda now: min(now // 20, 5), 170) == [159]
    assert sampled_at(lambda now: 0, 70) == [60]
    often = sampled_at(lambda now: now // 10 * 6 + min(now % 10, 5), 1000)
    assert 45 <= len(often) <= 56
