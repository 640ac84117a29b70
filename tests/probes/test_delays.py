"""Real host faults, as the scheduler, memory, block and TCP probes see them."""

import os
from contextlib import suppress

import pytest

from tests.probes import faults
from tests.probes.rig import loading

SPIN = "in_thread(forever, rt.cudaStreamSynchronize)"


def lost_ms(rig, kind):
    return sum(row["total_ns"] for row in rig.rows["host_delays"] if row["kind"] == kind) / 1e6


def of_kind(kind, least_ms=0):
    return lambda row: row["kind"] == kind and row["total_ns"] >= least_ms * 1e6


def blamed(rig, kind, tid):
    """Whom the next row of that thread blames."""
    row = rig.until("host_delays", lambda row: (row["kind"], row["tid"]) == (kind, tid))
    return row.get("blamed_pid"), row.get("blamed_name")


@pytest.fixture
def spinning(rig, puppet, standins):
    process = puppet()
    tid = process.run(
        f"{loading(standins)}\ncu.standin_delay(5_000_000); answer = {SPIN}.native_id"
    )
    return rig(process), tid


def test_a_hog_on_the_core_is_named_and_its_time_is_found_inside_calls(spinning):
    traced, tid = spinning
    faults.pin(traced.puppet.pid, faults.last_core())
    with faults.cpu_hog(faults.last_core(), "greedy", nice=-10) as hog:
        row = traced.until("host_delays", lambda row: row.get("blamed_pid") == hog.pid)
        slow = traced.until("slow_calls", lambda row: 2 * row["run_queue_ns"] > row["duration_ns"])
    assert (row["kind"], row["tid"], row["blamed_name"]) == ("run_queue", tid, "greedy")
    assert (slow["tid"], slow["function"]) == (tid, "cudaStreamSynchronize")
    assert lost_ms(traced, "throttled") == 0


def test_a_hog_that_changes_its_name_is_given_the_one_it_took_the_most_under(spinning, puppet):
    """Every new process does: until its exec it has the name of its parent."""
    (traced, tid), hog = spinning, puppet()
    for each in (traced.puppet, hog):
        faults.pin(each.pid, faults.last_core())
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, hog.pid, -10)
    traced.read()
    hog.run("""for name, seconds in (b"parent", 0.1), (b"greedy", 1), (b"last", 0.1):
    os.write(os.open("/proc/self/comm", os.O_WRONLY), name)
    end = time.process_time() + seconds
    while time.process_time() < end: pass""")
    assert blamed(traced, "run_queue", tid) == (hog.pid, "greedy")


def test_a_quota_is_throttling_and_not_a_wait_for_the_cpu(spinning):
    traced, tid = spinning
    with faults.cpu_quota(traced.puppet.pid, 0.1):
        row = traced.until("host_delays", of_kind("throttled", 100), tick_s=0.5)
        slow = traced.until("slow_calls", lambda row: 2 * row["throttled_ns"] > row["duration_ns"])
    assert (row["tid"], slow["tid"], row.get("blamed_pid")) == (tid, tid, None)


def test_a_thread_that_sleeps_loses_nothing_and_others_are_not_watched(rig):
    traced = rig()
    with faults.cpu_hog(faults.last_core()), faults.cpu_hog(faults.last_core()):
        traced.puppet.run("pass")
        traced.read()
        traced.puppet.run("time.sleep(1)")
        rows = traced.read()["host_delays"]
    assert {row["pid"] for row in traced.rows["host_delays"]} <= {traced.puppet.pid}
    assert sum(row["count"] for row in rows if row["kind"] == "run_queue") < 10


def test_waiting_for_a_disk_names_it(rig, tmp_path):
    disk, traced = faults.disk_of(tmp_path).name, rig()
    traced.puppet.run(f"""file = os.open("{tmp_path}/out", os.O_WRONLY | os.O_CREAT | os.O_DSYNC)
repeat(40, os.write, file, bytes(1 << 20))""")
    assert traced.until("host_delays", of_kind("block_io"))["blamed_name"] == disk


def test_of_two_disks_the_one_that_took_the_time_is_named(rig, tmp_path):
    disk, traced = faults.disk_of(tmp_path).name, rig()
    with faults.loop_disk(tmp_path) as other:
        traced.puppet.run(f"""import mmap
file = os.open("{tmp_path}/out", os.O_WRONLY | os.O_CREAT | os.O_DSYNC)
other, page = os.open("{other}", os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)""")
        traced.read()
        traced.puppet.run("""repeat(5, os.preadv, other, [page], 0)
end = time.monotonic() + 1
while time.monotonic() < end: os.pwrite(file, bytes(1 << 20), 0)
repeat(5, os.preadv, other, [page], 0)
os.close(other)""")
        assert blamed(traced, "block_io", traced.puppet.pid) == (None, disk)


def test_a_disk_that_was_used_a_while_ago_is_not_blamed_for_other_io(rig, puppet, tmp_path):
    """As on a network file system, the thread waits for pages without a request to a disk."""
    faults.disk_of(tmp_path)
    traced, reader = rig(), puppet()
    opening = f'file = os.open("{tmp_path}/data", os.O_RDWR | os.O_CREAT | os.O_DSYNC)'
    traced.puppet.run(f"""{opening}
os.write(file, bytes(128 << 10))
os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
time.sleep(1.1)""")
    traced.read()
    with faults.slow_disk(reader.pid, tmp_path, 64 << 10):
        reader.run(f"{opening}\nos.posix_fadvise(file, 0, 0, os.POSIX_FADV_WILLNEED)")
        traced.puppet.run("os.pread(file, 128 << 10, 0)")
    assert blamed(traced, "block_io", traced.puppet.pid) == (None, None)


def test_pages_are_counted_and_reclaim_is_timed(rig, tmp_path):
    faults.disk_of(tmp_path)
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(200 << 20)
    traced = rig()
    traced.puppet.run("time.sleep(0.01)")  # a thread is known from its first switch
    with faults.own_memory(traced.puppet.pid) as (trigger, text):
        traced.puppet.run(f"""file = open("{tmp_path}/sparse", "rb", buffering=0)
while file.read(1 << 20): pass""")
        pages = [r["count"] for r in traced.read()["host_delays"] if r["kind"] == "page_alloc"]
        assert sum(pages) >= (200 << 20) // 4096 - 256
        assert lost_ms(traced, "reclaim") == 0
        traced.puppet.run(f'os.write(os.open("{trigger}", os.O_WRONLY), b"{text}")')
        assert traced.until("host_delays", of_kind("reclaim"))["tid"] == traced.puppet.pid


def test_a_retransmit_is_laid_to_the_thread_that_used_the_socket(rig):
    traced = rig()
    tid = traced.puppet.run("""server = socket.create_server(("127.0.0.1", 0), backlog=0)
first = socket.create_connection(server.getsockname())
answer = in_thread(socket.create_connection, server.getsockname()).native_id""")
    assert traced.until("host_delays", of_kind("tcp_retransmit"))["tid"] == tid
