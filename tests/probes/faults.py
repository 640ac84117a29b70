"""Real host faults for processes that a test started. Each is undone when its block ends.

The cgroups are new children of the test's own. Where the machine refuses, the test is skipped.
"""

import os
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from gpusleuth.shippers.live.samplers.host.cgroups import Cgroups

_PERIOD_US = 100_000


def last_core():
    return max(os.sched_getaffinity(0))


def pin(pid, core):
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})


@contextmanager
def cpu_hog(core, name="hog", nice=0):
    """A process called `name` that spins on one core. It is no child of the workload."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, name)
        program.symlink_to(shutil.which("bash"))
        # It also ends by itself, should the test be killed.
        hog = subprocess.Popen([program, "-c", "while ((SECONDS < 600)); do :; done"])
        try:
            pin(hog.pid, core)
            with suppress(PermissionError):
                os.setpriority(os.PRIO_PROCESS, hog.pid, nice)
            yield hog
        finally:
            hog.kill()
            hog.wait()


@contextmanager
def _child_cgroup(controller, pid, v1, v2):
    """Moves the process into a new cgroup with the settings for its version, and back."""
    own = Cgroups().of(os.getpid()).get(controller)
    if own is None:
        pytest.skip(f"no cgroup controller {controller} is mounted")
    child = own.folder / f"gpusleuth-test-{uuid.uuid4().hex[:8]}"
    try:
        try:
            child.mkdir()
            for name, value in (v2 if own.is_v2 else v1).items():
                (child / name).write_text(str(value))
            (child / "cgroup.procs").write_text(str(pid))
        except OSError as error:
            pytest.skip(f"cannot make a {controller} cgroup: {error}")
        yield child
    finally:
        _remove(child, own.folder)


def _remove(child, parent):
    deadline = time.monotonic() + 10
    while child.exists():
        for pid in (child / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (parent / "cgroup.procs").write_text(pid)
        try:
            child.rmdir()
        except OSError:  # busy while a process in it is exiting
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def cpu_quota(pid, cores=0.1):
    quota = int(cores * _PERIOD_US)
    v1 = {"cpu.cfs_period_us": _PERIOD_US, "cpu.cfs_quota_us": quota}
    return _child_cgroup("cpu", pid, v1, {"cpu.max": f"{quota} {_PERIOD_US}"})


@contextmanager
def own_memory(pid):
    """Gives a file and a text. Whoever writes the one to the other reclaims the process's cache.

    There is no limit, since a sandbox may take an OOM kill below it for its own.
    """
    with _child_cgroup("memory", pid, {}, {}) as child:
        is_v1 = (child / "memory.force_empty").exists()
        yield (child / "memory.force_empty", "0") if is_v1 else (child / "memory.reclaim", "32M")


def disk_of(path):
    """The sysfs folder of the whole disk that holds `path`."""
    device = Path(path).stat().st_dev
    folder = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    if not folder.exists():
        pytest.skip(f"{path} is not on a block device")
    return folder.parent if (folder / "partition").exists() else folder


@contextmanager
def loop_disk(folder):
    """The path of a second block device, backed by a new file in `folder`."""
    image = Path(folder, "disk.img")
    image.write_bytes(bytes(1 << 20))
    try:
        device = subprocess.check_output(["losetup", "--find", "--show", image], text=True).strip()
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot make a loop device: {error}")
    try:
        yield device
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


def slow_disk(pid, path, bytes_a_second=1 << 20):
    """Slows the process's reads, and its O_DIRECT or synced writes, on the disk of `path`."""
    disk = (disk_of(path) / "dev").read_text().strip()
    v1 = {f"blkio.throttle.{op}_bps_device": f"{disk} {bytes_a_second}" for op in ("read", "write")}
    v2 = {"io.max": f"{disk} rbps={bytes_a_second} wbps={bytes_a_second}"}
    return _child_cgroup("blkio", pid, v1, v2)
