import errno
import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from gpusleuth.report.calls import CallSummary
from gpusleuth.report.json_file import json_output
from gpusleuth.report.run import Findings, print_findings
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.verdict import Input
from gpusleuth.shippers.settings import ShipSettings
from tests.commands.faked import COMMAND, XID, calls, line
from tests.services.processes import environment, wait_until

LAUNCHES = line("cuda_calls", **calls("cudaLaunchKernel", 100, 5000))
SENDS = ("sh", "-c", 'test -e "$FAKE_ROWS" && printf %s "$0" >>"$FAKE_ROWS" && echo sent')
COUNTS_INTERRUPTS = """
import signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", flush=True)
seen = [signal.sigwait([signal.SIGINT])]
while signal.sigtimedwait([signal.SIGINT], 0.5):
    seen.append(1)
sys.exit(10 + len(seen))
"""


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z" not in stat.read_text()


def test_the_command_waits_for_the_sources_and_its_last_calls_count(start_faked, tmp_path):
    rows = LAUNCHES + line("cuda_calls", **calls("cudaMalloc", 2, 3_000_000, failed=1))
    trace = start_faked("trace", "--json", "out.json", "--", *SENDS, rows)
    assert (trace.wait(), trace.stdout) == (0, "sent\n")
    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["verdicts"], document["exit_status"]) == ([], 0)
    assert list(document["calls"]) == ["cudaMalloc", "cudaLaunchKernel"]
    wanted = {"count": 100, "p50_ns": 5000, "p99_ns": 5000, "estimated": False, "failed": 0}
    assert document["calls"]["cudaLaunchKernel"].items() >= wanted.items()
    assert "1 failed" in trace.stderr
    assert "shows no delay" in trace.stderr


def test_a_fault_at_the_very_end_is_judged_and_one_from_before_is_not(start_faked, tmp_path):
    old = line("logs", channel="kernel", text=XID.replace("3b", "5e"), time_ms=1_700_000_000_000)
    rows = old + line("logs", channel="kernel", text=XID, source="caf\udce9")
    trace = start_faked("trace", "--json", "out.json", *SENDS, rows)
    assert trace.wait() == 1
    (verdict,) = json.loads((tmp_path / "out.json").read_text())["verdicts"]
    assert (verdict["pattern"], verdict["culprits"][0]["pci"]) == ("gpu_off_bus", "0000:3b:00.0")
    assert "CRITICAL gpu_off_bus" in trace.stderr


def test_no_data_is_not_healthy(start_faked):
    blind = start_faked(
        "trace", "true", FAKE_PROBLEM="bcc is not installed", GPUSLEUTH_SHIP__PROBES="off"
    )
    assert blind.wait() == 2
    assert "probes are unavailable, so no CUDA call will be seen: bcc is not" in blind.stderr
    assert "nothing is known" in blind.stderr
    assert "shows no delay" not in blind.stderr


def test_the_command_runs_as_it_would_alone(run_gpusleuth):
    script = (
        "cat; echo $POLARS_MAX_THREADS; ls /proc/$$/fd; grep ^Sig[BI] /proc/self/status; exit 7"
    )
    alone = subprocess.run(["sh", "-c", script], input="typed\n", capture_output=True, text=True)
    traced = run_gpusleuth(
        "trace", "sh", "-c", script, input="typed\n", env={"PYTHONPROFILEIMPORTTIME": 1}
    )
    assert (traced.returncode, traced.stdout) == (7, alone.stdout)
    assert "sh ended with status 7." in traced.stderr
    imported = {row.rpartition("|")[2].strip() for row in traced.stderr.splitlines()}
    assert "polars" in imported
    assert not imported & {"faust", "chdb", "clickhouse_connect", "pyarrow", "confluent_kafka"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_is_no_end_and_a_signal_is_passed_on(start_faked, number):
    trace = start_faked("trace", "sh", "-c", "echo $$; kill -STOP $$; echo on; exec sleep 60")
    pid = int(wait_until(lambda: trace.stdout))
    wait_until(lambda: ") T" in Path(f"/proc/{pid}/stat").read_text())
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
    assert trace.stop(number) == 128 + number
    assert f"ended on signal {int(number)}" in trace.stderr


def test_seconds_ends_the_command_with_its_children(start_faked, rows_file):
    rows_file.write_text(LAUNCHES)
    trace = start_faked("trace", "--seconds", 0.5, "sh", "-c", "sleep 60 & echo $!; wait")
    assert trace.wait() == 0
    assert not is_alive(int(trace.stdout))


def test_a_running_process_is_left_running(start_faked, rows_file):
    rows_file.write_text(LAUNCHES)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat:
        first, second = (start_faked("trace", "--pid", cat.pid, "--json", "-") for _ in range(2))
        first.wait_for_output("tracing cat")
        second.wait_for_output("tracing cat")
        assert (first.stop(signal.SIGINT), cat.poll(), second.running) == (0, None, True)
        cat.stdin.close()
        assert second.wait() == 0
    assert json.loads(second.stdout)["calls"]["cudaLaunchKernel"]["count"] == 100


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_under_sudo_the_command_and_the_file_are_the_users(start_faked, tmp_path):
    trace = start_faked("trace", "--json", "out.json", "sh", "-c", "id -u; id -G", SUDO_UID=65534)
    kept = start_faked("trace", "--user", "root", "id", "-u", SUDO_UID=65534)
    trace.wait(), kept.wait()
    assert (trace.stdout, kept.stdout) == ("65534\n65534\n", "0\n")
    assert (tmp_path / "out.json").stat().st_uid == 65534


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give either a command"),
        (("--pid", 1 << 30), "there is no process"),
        (("--seconds", "nan", "true"), "--seconds must be"),
        (("no-such-program",), "command not found"),
        (("/etc/passwd",), "Permission denied"),
        (("--json", "absent/out.json", "echo", "ran"), "cannot write absent/out.json"),
    ],
)
def test_bad_usage(run_gpusleuth, tmp_path, arguments, message):
    run = run_gpusleuth("trace", *arguments, cwd=tmp_path)
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (2, "", 1)
    assert message in run.stderr


def test_on_a_terminal_figures_keep_to_a_footer_and_ctrl_c_arrives_once(faked_variables, rows_file):
    rows_file.write_text(LAUNCHES)
    terminal, own = pty.openpty()
    fcntl.ioctl(own, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    trace = subprocess.Popen(
        ["setsid", "--ctty", *COMMAND, "trace", sys.executable, "-c", COUNTS_INTERRUPTS],
        env=environment(faked_variables | {"TERM": "xterm"}),
        **dict.fromkeys(("stdin", "stdout", "stderr"), own),
    )
    screen = bytearray()

    def shows(*texts):
        while select.select([terminal], [], [], 0)[0]:
            screen.extend(os.read(terminal, 1 << 16))
        return all(text in screen for text in texts)

    try:
        wait_until(lambda: shows(b"ready", b"\x1b[1;17r", b"cudaLaunchKernel"), 30, lambda: screen)
        os.write(terminal, b"\x03")
        wait_until(lambda: shows(b"ended with status"), 30, lambda: screen)
        assert trace.wait(30) == 11
    finally:
        trace.terminate()
        os.close(terminal)
        os.close(own)
    assert b"\x1b" not in screen.rpartition(b"\x1b[r\x1b8\x1b[J")[2]


@pytest.mark.parametrize("command", ["/etc/passwd", "no-such-program"])
def test_a_failed_start_leaves_the_json_file_as_it_was(start_faked, tmp_path, command):
    (tmp_path / "old.json").write_text("kept")
    runs = [start_faked("trace", "--json", name, command) for name in ("old.json", "new.json")]
    assert [run.wait() for run in runs] == [2, 2]
    assert {each.name: each.read_text() for each in tmp_path.glob("*.json")} == {"old.json": "kept"}


def test_a_longer_file_is_there_for_the_command_and_then_replaced_whole(start_faked, tmp_path):
    (tmp_path / "out.json").write_text("x" * 100_000)
    trace = start_faked("trace", "--json", "out.json", "wc", "-c", "out.json")
    trace.wait()
    assert trace.stdout == "100000 out.json\n"
    assert json.loads((tmp_path / "out.json").read_text())["exit_status"] == 0


def test_with_no_room_for_the_document_the_old_one_stays(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    (path := tmp_path / "out.json").write_text("kept")
    with pytest.raises(UserError, match="No space"), json_output(path) as output:
        output.write("a longer document")
    assert path.read_text() == "kept"


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("has_calls", [False, True])
def test_the_report_says_what_can_be_missed(exact, has_calls, capsys):
    seen = {"cudaFree": CallSummary(1, 1, 1, 1, 1, 0, False, None)} if has_calls else {}
    findings = Findings([], [Input("probes", "live", 0, None)], seen, {})
    print_findings(findings, sys.stdout, ShipSettings(exact=exact))
    report = capsys.readouterr().out
    assert ("may be missed; use --exact" in report) != exact
    assert "none was made" not in report


def test_a_document_on_standard_output_is_alone_there(start_faked):
    trace = start_faked("trace", "--json", "-", *SENDS, LAUNCHES)
    assert trace.wait() == 0
    assert json.loads(trace.stdout)["exact"] is False
    assert "sent\n" in trace.stderr
