"""Which real processes count as workloads, and under which job."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

from gpusleuth.shippers.live import workloads as module
from gpusleuth.shippers.live.ranks import naming
from gpusleuth.shippers.live.ranks.scoped import ScopedFinder
from gpusleuth.shippers.live.workloads import Scope, Workloads
from tests.services.processes import wait_until

# Obeys one line at a time, and answers each with a pid.
PUPPET = """
import mmap, os, sys, time
for line in sys.stdin:
    order, _, path = line.strip().partition(" ")
    pid = os.getpid()
    if order == "map":
        with open(path, "rb") as file:
            kept = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    elif order == "fork" and not (pid := os.fork()):
        time.sleep(300)
        os._exit(0)
    print(pid, flush=True)
    if order == "exec":
        os.execv("/bin/sleep", ["sleep", "300"])
"""


class Puppet(subprocess.Popen):
    def __init__(self, folder, env):
        command = [sys.executable, "-IS", "-c", PUPPET]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(command, env=env, text=True, start_new_session=True, **pipes)
        self._folder = folder
        self.do("wait")

    def do(self, order):
        print(order, file=self.stdin, flush=True)
        return int(self.stdout.readline())

    def load(self, library):
        (self._folder / library).touch()
        os.truncate(self._folder / library, 1)
        self.do(f"map {self._folder / library}")
        return self


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_SCAN_S", 0)
    monkeypatch.setattr(naming, "telling_cgroup", lambda _: "/")
    started = []

    def start(**env):
        started.append(Puppet(tmp_path, env))
        return started[-1]

    yield start
    for puppet in started:
        with puppet, suppress(ProcessLookupError):
            os.killpg(puppet.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("library", "counts"),
    [
        ("libcuda.so.580.65.06", True),
        ("libcudart-d0da41ae.so.12", True),
        ("librccl.so.1", True),
        ("libcudatools.so", False),
    ],
)
def test_a_process_counts_once_it_has_loaded_a_gpu_library(start, library, counts):
    puppet, workloads = start(), Workloads("n1")
    assert puppet.pid not in workloads.current()
    puppet.load(library)
    workloads.look_again(puppet.pid)
    assert (puppet.pid in workloads.current()) == counts


def test_a_process_is_looked_at_again_unasked(start):
    puppet, workloads = start(), Workloads("n1")
    workloads.current()
    puppet.load("libcuda.so.1")
    wait_until(lambda: puppet.pid in workloads.current())


def test_a_noticed_process_counts_until_it_ends(start):
    puppet, workloads = start(SLURM_JOB_ID="81"), Workloads("n1")
    workloads.notice(puppet.pid)
    first = workloads.current()
    assert first[puppet.pid].place == {"job": "81", "attempt": 0, "rank": None, "pid": puppet.pid}
    assert workloads.current()[puppet.pid] == first[puppet.pid]
    puppet.kill()
    os.waitid(os.P_PID, puppet.pid, os.WEXITED | os.WNOWAIT)  # a zombie has ended too
    assert puppet.pid not in workloads.current()
    assert puppet.pid in first


def test_forks_share_a_job_and_keep_it_as_orphans(start):
    parent, other = start().load("libcuda.so.1"), start().load("libcuda.so.1")
    child, workloads = parent.do("fork"), Workloads("n1")
    jobs = [workloads.current()[pid].job for pid in (parent.pid, child, other.pid)]
    assert jobs == [f"n1:pid{parent.pid}", f"n1:pid{parent.pid}", f"n1:pid{other.pid}"]
    parent.kill()
    parent.wait()
    assert workloads.current()[child].job == jobs[0]


def test_a_rank_that_is_found_later_takes_its_forks_along(start):
    puppet, ranks = start().load("libcuda.so.1"), {}
    child, workloads = puppet.do("fork"), Workloads("n1", ranks=lambda: ranks)
    assert workloads.current()[puppet.pid].rank is None
    ranks[puppet.pid] = {"job": "7", "attempt": 2, "rank": 3, "is_hooked": False}
    found = [workloads.current()[pid] for pid in (puppet.pid, child)]
    assert [(each.job, each.attempt, each.rank) for each in found] == [("7", 2, 3), ("7", 2, None)]


def test_a_scope_holds_its_whole_tree_and_nothing_else(start):
    root, stranger = start(), start().load("libcuda.so.1")
    workloads = Workloads("n1", scope=Scope(root.pid, "mine"))
    workloads.notice(stranger.pid)
    assert list(workloads.current()) == [root.pid]
    child = root.do("fork")
    jobs = {pid: each.job for pid, each in workloads.current().items()}
    assert jobs == {root.pid: "mine", child: "mine"}
    root.do("exec")
    wait_until(lambda: workloads.current()[root.pid].name == "sleep")
    root.kill()
    root.wait()
    assert list(workloads.current()) == [child]


def test_look_again_does_not_wait_for_the_next_scan(start, monkeypatch):
    monkeypatch.setattr(module, "_SCAN_S", 3600)
    root = start()
    workloads = Workloads("n1", scope=Scope(root.pid, "mine"))
    workloads.current()
    child = root.do("fork")
    assert child not in workloads.current()
    workloads.look_again(child)
    assert child in workloads.current()


def test_forks_do_not_crowd_out_a_rank(start, monkeypatch):
    monkeypatch.setattr(module, "MAX_WORKLOADS", 2)
    root = start()
    *_, last = (root.do("fork") for _ in range(3))
    ranks = {last: {"job": "7", "attempt": 0, "rank": 0, "is_hooked": False}}
    workloads = Workloads("n1", ranks=lambda: ranks, scope=Scope(root.pid, "mine"))
    assert set(workloads.current()) == {root.pid, last}


def test_a_blocked_scan_holds_up_no_other_source(start):
    root, entered, freed = start(), threading.Event(), threading.Event()

    def ranks():
        entered.set()
        freed.wait()
        return {}

    workloads = Workloads("n1", ranks=ranks, scope=Scope(root.pid, "mine"))
    scanner = threading.Thread(target=workloads.current, daemon=True)
    scanner.start()
    entered.wait()
    assert workloads.current() == {}
    freed.set()
    scanner.join()
    assert list(workloads.current()) == [root.pid]


def test_a_scope_finds_only_its_own_ranks(start):
    ours, _ = (start(RANK="1", WORLD_SIZE="2").load("libnccl.so.2") for _ in range(2))
    found = ScopedFinder(Scope(ours.pid, "mine"), "n1").scan()
    assert [(each.pid, each.identity["job"], each.identity["rank"]) for each in found] == [
        (ours.pid, "mine", 1)
    ]
