import gzip
import os
import random
import shutil
import time

import pytest

from gpusleuth.shippers.live import followed_file, log_files
from gpusleuth.shippers.live.lines import MAX_LINE_BYTES
from gpusleuth.shippers.live.source import MAX_TICK_LINES
from tests.live.helpers import append, dump, pick

XID = "[  812.400000] NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"
KEY = ("source_id", "position", "line", "job", "node", "text")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "train.log"


@pytest.fixture
def quiet(monkeypatch):
    """Sets whether files count as having been quiet."""

    def set_quiet(is_quiet):
        monkeypatch.setattr(followed_file, "QUIET_S", 0 if is_quiet else 1e6)

    set_quiet(False)
    return set_quiet


def test_lines_are_numbered_and_sent_once_across_restarts(ship, log):
    append(log, b"\xef\xbb\xbfone\r\n\ntw\xffo\n")
    first = ship.start(logs=[str(log)]).tick()
    assert pick(first, "position", "line", "text") == [
        (1, 1, "one"),
        (2, 2, ""),
        (3, 3, "tw\ufffdo"),
    ]
    assert pick(first, "source", "channel", "node")[0] == (str(log), "job", None)
    ship.restart()
    append(log, "four\n")
    later = ship.start(logs=[f"{log.parent}/*.log"]).tick()
    assert pick(later, "source_id", "line", "text") == [(first[0]["source_id"], 4, "four")]


@pytest.mark.parametrize("glob", ["train.log", "train.log*"])
@pytest.mark.parametrize("how", ["rename", "copytruncate"])
@pytest.mark.parametrize("meanwhile", ["running", "idle", "down"])
def test_rotation_loses_and_repeats_nothing(ship, log, monkeypatch, glob, how, meanwhile):
    if meanwhile == "idle":
        monkeypatch.setattr(log_files, "CLOSE_AFTER_S", 0)
    append(log, "old 1\n")
    ship.start(logs=[f"{log.parent}/{glob}"]).tick()
    ship.restart() if meanwhile == "down" else ship.tick()
    append(log, "old 2\n")
    (os.rename if how == "rename" else shutil.copy)(log, f"{log}.1")
    log.write_text("new 1, which is longer\nnew 2\n")
    (log.parent / "train.log.2.gz").write_bytes(gzip.compress(b"older\n" * 50))
    if meanwhile == "down":
        ship.start()
    ship.tick()
    ship.restart().start().tick()
    rows = ship.rows()
    assert pick(rows, "line", "text") == [
        (1, "old 1"),
        (2, "old 2"),
        (1, "new 1, which is longer"),
        (2, "new 2"),
    ]
    old, old_too, new, new_too = pick(rows, "source_id")
    assert old == old_too != new == new_too


@pytest.mark.parametrize("is_rotated", [True, False])
def test_a_file_compressed_while_down_is_reported_and_a_cleared_one_not(ship, log, is_rotated):
    append(log, "old 1\n")
    ship.start(logs=[f"{log}*"]).tick()
    ship.restart()
    log.with_suffix(".log.1.gz").write_bytes(gzip.compress(b"old 1\nold 2\n"))
    log.unlink()
    if is_rotated:
        log.write_text("new 1\n")
    ship.start().tick(), ship.tick()
    told = [row for row in ship.rows("source_statuses") if row["source"] == str(log)]
    gone = "the earlier file is gone, with any lines after its byte 6"
    assert pick(told, "problem") == [gone] * is_rotated


def test_a_copy_is_not_a_new_log_while_the_original_awaits_truncation(ship, log, monkeypatch):
    monkeypatch.setattr(log_files, "QUIET_S", 1e6)
    append(log, "one\n")
    ship.start(logs=[f"{log}*"]).tick()
    shutil.copy(log, f"{log}.1")
    assert ship.tick() == []
    log.write_text("")
    append(log.with_name("train.log.7"), "another rank\n")
    assert pick(ship.tick() + ship.tick(), "text") == ["another rank"]


def test_a_deleted_file_is_read_to_its_end(ship, log):
    append(log, "one\n")
    ship.start(logs=[str(log)]).tick()
    append(log, "two\n")
    log.unlink()
    assert pick(ship.tick(), "line", "text") == [(2, "two")]


def test_a_rerun_that_prints_the_same_is_sent_again(ship, log):
    append(log, "CUDA out of memory\n")
    [first] = ship.start(logs=[str(log)]).tick()
    log.write_text("")
    ship.tick()
    append(log, "CUDA out of memory\n")
    [second] = ship.tick()
    assert second["line"] == 1
    assert second["source_id"] != first["source_id"]


def test_a_writer_that_keeps_its_offset_after_truncation(ship, log):
    with log.open("wb", buffering=0) as writer:
        writer.write(b"one\n")
        ship.start(logs=[str(log)]).tick()
        os.truncate(log, 0)
        writer.seek((1 << 30) + 100)
        writer.write(b"two\n")
    assert pick(ship.tick(), "line", "text") == [(1, "two")]


@pytest.mark.parametrize("has_generations", [True, False])
def test_another_job_gets_the_inode(ship, tmp_path, monkeypatch, has_generations):
    if not has_generations:
        monkeypatch.setattr(followed_file, "_FS_IOC_GETVERSION", 0)
    first, second = tmp_path / "slurm-11.out", tmp_path / "slurm-12.out"
    append(first, "banner\n")
    ship.start(logs=[f"{tmp_path}/*.out"]).tick()
    ship.restart()
    first.unlink() if has_generations else first.rename(second)
    second.write_text("banner\nmore\n")
    assert pick(ship.start().tick(), "job", "line") == [("12", 1), ("12", 2)]


def test_a_folder_that_is_mounted_late_keeps_its_positions(ship, tmp_path):
    append(tmp_path / "mount/a.log", "one\n")
    ship.start(logs=[f"{tmp_path}/mount/*.log"]).tick()
    ship.restart()
    (tmp_path / "mount").rename(tmp_path / "away")
    ship.start().tick()
    (tmp_path / "away").rename(tmp_path / "mount")
    append(tmp_path / "mount/a.log", "two\n")
    assert pick(ship.tick(), "line", "text") == [(2, "two")]


def test_half_a_line_waits_then_goes_out_then_is_completed(ship, log, quiet):
    append(log, "one\nCUDA out of")
    assert pick(ship.start(logs=[str(log)]).tick() + ship.tick(), "text") == ["one"]
    quiet(True)
    assert pick(ship.tick() + ship.tick(), "position", "text") == [(2, "CUDA out of")]
    append(log, " memory\nthree")
    assert pick(ship.tick(), "line", "text") == [(2, "CUDA out of memory"), (3, "three")]
    append(log, "\nfour\n")
    assert pick(ship.tick(), "position", "line", "text") == [(4, 4, "four")]
    assert len(set(pick(ship.rows(), "source_id", "position"))) == 5


def test_an_endless_progress_bar_hides_no_error(ship, log, quiet):
    append(log, "\r 50%|#####     |" * MAX_LINE_BYTES)
    assert set(pick(ship.start(logs=[str(log)]).tick(), "line")) == {1}
    append(log, "RuntimeError: boom\nnext\n")
    *_, error, following = ship.tick()
    assert (error["line"], error["text"][-18:]) == (1, "RuntimeError: boom")
    assert (following["position"], following["text"]) == (2, "next")


def test_lines_sent_again_after_a_crash_are_the_same(ship, log, quiet):
    quiet(True)
    append(log, "one\nhalf")
    before = ship.start(logs=[f"{log.parent}/*"]).tick_and_crash()
    append(log, " a line\n")
    append(log.with_name("slurm-7.out"), "would give the folder another job\n")
    again = [row for row in ship.start().tick() if row["source"] == str(log)]
    assert pick(again, *KEY) == pick(before, *KEY)
    assert pick(ship.tick(), "line", "text") == [(2, "half a line")]


def test_other_content_never_reuses_unacknowledged_keys(ship, log):
    banner = "same banner\n" * 200
    append(log, banner)
    ship.start(logs=[str(log)]).tick()
    append(log, "first run\n")
    [before] = ship.tick_and_crash()
    log.write_text(banner + "other run\n")
    after = ship.start().tick()[-1]
    assert (after["text"], after["line"]) == ("other run", before["line"])
    assert after["source_id"] != before["source_id"]


@pytest.mark.parametrize("seed", range(6))
def test_random_writes_rotations_and_crashes(ship, log, quiet, seed):
    chance = random.Random(seed)
    written, rest, rotations = [], "", 0
    ship.start(logs=[f"{log}*"])
    for step in range(120):
        action = chance.choice(["write", "write", "tick", "tick", "crash", "kill", "rotate"])
        quiet(chance.random() < 0.3)
        if action == "write":
            written.append(f"<{step}> {'x' * chance.choice([0, 30, 3000])} </{step}>")
            text = rest + written[-1] + "\n"
            cut = chance.choice([len(text), chance.randrange(len(rest), len(text))])
            append(log, text[:cut])
            rest = text[cut:]
        elif action == "rotate" and log.exists():
            append(log, rest)
            rest, rotations = "", rotations + 1
            log.rename(f"{log}.{rotations}")
            os.utime(f"{log}.{rotations}", (time.time() - 60,) * 2)
        elif action == "tick":
            ship.tick()
        elif action == "crash":
            ship.tick_and_crash()
            ship.start()
        elif action == "kill":
            ship.start()
    append(log, rest)
    ship.tick(), ship.tick()
    stored = {}
    for row in pick(ship.rows(), *KEY):
        assert stored.setdefault(row[:2], row) == row
    assert sorted(row[-1] for row in stored.values() if row[-1] in written) == sorted(written)


def test_only_lines_seen_arriving_get_a_time(ship, log, monkeypatch):
    monkeypatch.setattr(followed_file, "CAUGHT_UP_S", 1e6)
    monkeypatch.setattr(log_files, "CAUGHT_UP_S", 1e5)
    old = log.with_name("old.log")
    append(old, "last week\n")
    os.utime(old, (time.time() - 7 * 86400,) * 2)
    append(log, "backlog\n" * (MAX_TICK_LINES + 5))
    backlog = ship.start(logs=[f"{log.parent}/*.log"]).tick()
    assert len(backlog) == MAX_TICK_LINES
    assert set(pick(backlog + ship.tick(), "text", "time_ms")) == {("backlog", None)}
    append(log, "live\n")
    append(log.with_name("new.log"), "new\n")
    append(old, "grown\n")
    timed = {row["text"]: row["time_ms"] is not None for row in ship.tick()}
    assert timed == {"live": True, "new": True, "last week": False, "grown": False}


def test_a_flood_does_not_starve_another_file(ship, log):
    append(log, "flood\n" * 3 * MAX_TICK_LINES)
    append(log.with_name("z.log"), "error\n")
    assert "error" in pick(ship.start(logs=[f"{log.parent}/*"]).tick(), "text")


def test_only_a_machine_entry_speaks_for_the_kernel(ship, tmp_path):
    append(tmp_path / "kern.log", XID + "no framing\n")
    append(tmp_path / "job.log", XID)
    machine = {"path": f"{tmp_path}/kern.log", "machine": True}
    rows = ship.start(logs=[f"{tmp_path}/*.log", machine]).tick()
    assert pick(rows, "source", "channel", "node", "job") == [
        (f"{tmp_path}/kern.log", "kernel", "n1", None),
        (f"{tmp_path}/kern.log", "system", "n1", None),
        (f"{tmp_path}/job.log", "job", None, str(tmp_path)),
    ]


def test_a_container_line_is_joined_across_a_restart(ship, log):
    append(log, "2026-07-13T19:02:34.000000001Z stderr P CUDA out \n")
    ship.start(logs=[str(log)]).tick()
    ship.restart()
    append(log, "2026-07-13T19:02:35.000000001Z stderr F of memory\n")
    rows = ship.start().tick()
    assert pick(rows, "line", "text", "time_ms") == [(2, "CUDA out of memory", 1783969355000)]


def test_a_file_with_several_names_is_sent_once(ship, log):
    append(log, "one\n")
    log.with_name("latest.log").symlink_to(log)
    log.with_name("nccl_trace_rank_0").write_bytes(dump())
    rows = ship.start(logs=[f"{log.parent}/*", f"{log.parent}/**/*.log"]).tick() + ship.tick()
    assert pick(rows, "source", "text") == [(str(log), "one")]


def test_a_name_that_is_not_utf8_or_one_line(ship, tmp_path, caplog):
    append(tmp_path / os.fsdecode(b"caf\xe9.log"), "one\n")
    os.mkfifo(tmp_path / "a\nERROR forged\x1b[2J.log")
    rows = ship.start(logs=[f"{tmp_path}/*.log"]).tick()
    assert pick(rows, "source") == [f"{tmp_path}/caf\\xe9.log"]
    assert ship.restart().start().tick() == []
    assert all(message.isprintable() for message in caplog.messages)
    assert "forged" in caplog.text


def test_the_number_of_files_is_bounded(ship, tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_FILES", 2)
    for name in "abc":
        append(tmp_path / name, f"{name}\n")
    assert pick(ship.start(logs=[f"{tmp_path}/*"]).tick(), "text") == ["a", "b"]
    assert "already follows 2 files" in ship.troubles()[0]["problem"]
    os.utime(tmp_path / "a", (0, 0))
    assert pick(ship.tick() + ship.tick(), "text") == ["c"]
