"""The epilog under a real slurmctld and slurmd."""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.deploy.conftest import DEPLOY, ROOT, run
from tests.services.processes import free_ports, wait_until
from tests.services.tools import FOLDER

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="slurmd needs root")
EPILOG = DEPLOY / "slurm/gpusleuth-epilog"
LOG = ROOT / "gpusleuth/demo/incidents/off_bus/slurm-496670.out"
HEADING = "--- gpusleuth on job"


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture(scope="module")
def folder():
    """Open to all, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


@pytest.fixture(scope="module")
def submit(start_tool, folder):
    """Runs a job on two nodes, and returns its id once both epilogs have ended."""
    port, *node_ports = free_ports(3)
    shutil.copytree(FOLDER.parent / "debian/usr/bin", folder / "bin", ignore=_all_but_scontrol)
    shutil.copytree(FOLDER.parent / "slurm-plugins", folder / "plugins")
    # Another user may be unable to reach this checkout's Python.
    real = f'exec {sys.executable} -m gpusleuth "$@"'
    script(folder / "bin/gpusleuth", f'[ "$(id -u)" = 0 ] && {real}; echo "as $(id -un)"')
    variables = f"LD_LIBRARY_PATH={folder}/plugins GPUSLEUTH_EPILOG_PATH={folder}/bin"
    script(folder / "epilog", f"{variables} {EPILOG}; echo $? >>{folder}/ended-$SLURM_JOB_ID")
    nodes = "\n".join(
        f"NodeName=n{number} NodeHostname=localhost NodeAddr=127.0.0.1 Port={each}"
        for number, each in enumerate(node_ports)
    )
    (folder / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost=localhost(127.0.0.1)
        SlurmctldPort={port}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        AuthType=auth/none
        CredType=cred/none
        ProctrackType=proctrack/pgid
        SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
        StateSaveLocation={folder}
        SlurmctldPidFile={folder}/pid
        SlurmdPidFile={folder}/pid-%n
        SlurmdSpoolDir={folder}/spool-%n
        PluginDir={folder}/plugins
        PrologFlags=Alloc
        Epilog={folder}/epilog
        {nodes}
        PartitionName=all Nodes=ALL Default=YES
    """)
    env = {"SLURM_CONF": folder / "slurm.conf"}
    daemons = [start_tool("slurmctld", "-D", env=env)]
    # slurmd runs slurmstepd from /usr/sbin, and listens at the address of its host name.
    box = ["--dev-bind", "/", "/", "--ro-bind", FOLDER.parent / "debian/usr/sbin", "/usr/sbin"]
    box += ["--unshare-uts", "--hostname", "localhost", "--die-with-parent"]
    for node in ("n0", "n1"):
        daemons.append(start_tool("bwrap", *box, FOLDER / "slurmd", "-D", "-N", node, env=env))

    def submit(command, *options):
        arguments = ["--parsable", "--nodes=2", f"--chdir={folder}", *options, "--wrap", command]
        job = run("sbatch", *arguments, env=env).strip()
        ended = folder / f"ended-{job}"
        wait_until(
            lambda: ended.exists() and ended.read_text() == "0\n0\n",
            30,
            lambda: "".join(daemon.output[-1500:] for daemon in daemons),
        )
        return job

    return submit


def _all_but_scontrol(_, names):
    return set(names) - {"scontrol"}


def test_a_failed_job_is_diagnosed_once_whatever_its_files_are_called(submit, folder):
    names = ["--job-name=my run", "--output=%x %4j-%N.out", "--error=%j.err"]
    job = submit(f"echo begun; cat {LOG} >&2; exit 1", *names)
    (file,) = folder.glob(f"my run {job:0>4}-*.out")
    output = file.read_text()
    assert output.count(HEADING) == 1
    assert "CRITICAL" in output.partition(HEADING)[2]


def test_a_job_that_succeeds_is_left_alone(submit, folder):
    job = submit("echo fine")
    assert (folder / f"slurm-{job}.out").read_text() == "fine\n"


def test_a_job_that_is_killed_is_diagnosed(submit, folder):
    job = submit(f"cat {LOG}; kill -KILL $$")
    assert HEADING in (folder / f"slurm-{job}.out").read_text()


def test_it_writes_only_what_the_jobs_user_may(submit, folder):
    job = submit("exit 1", "--uid=nobody", "--export=ALL")
    assert (folder / f"slurm-{job}.out").read_text().endswith("as nobody\n")
    (roots := folder / "roots").write_text("untouched")
    submit(f"ln -sf {roots} linked.out; exit 1", "--uid=nobody", "--output=linked.out")
    assert (folder / "linked.out").is_symlink()
    assert roots.read_text() == "untouched"


def test_a_controller_that_hangs_does_not_hold_the_node(tmp_path):
    script(tmp_path / "scontrol", f"touch {tmp_path}/asked; sleep 60")
    env = {"GPUSLEUTH_EPILOG_PATH": tmp_path, "GPUSLEUTH_EPILOG_SECONDS": 1}
    began = time.monotonic()
    run("bash", EPILOG, env=env | {"SLURM_JOB_ID": 1, "SLURM_JOB_UID": 0})
    assert (tmp_path / "asked").exists()
    assert time.monotonic() - began < 20
