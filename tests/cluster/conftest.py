"""A real Slurm controller, Kubernetes API server and Alertmanager, with no nodes behind them."""

import getpass
import os
import subprocess
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from gpusleuth.act.web import Web
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.security import Tls
from tests.conftest import skipped_when_missing
from tests.services.processes import Process, free_ports, wait_until
from tests.services.tools import FOLDER, tool


@pytest.fixture(scope="session")
def start_tool(tmp_path_factory):
    with ExitStack() as running:

        def start(name, *arguments, env=None):
            with skipped_when_missing():
                process = Process([tool(name), *arguments], tmp_path_factory.mktemp("tool"), env)
            running.callback(process.kill)
            return process

        yield start


def await_answer(process, ask):
    def answers():
        assert process.running, process.output
        with suppress(UserError):
            return ask().status == 200

    wait_until(answers, 120, lambda: process.output[-3000:])


@pytest.fixture(scope="session")
def alertmanager_url(start_tool, tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("alertmanager"), free_ports()
    (folder / "config").write_text("{route: {receiver: none}, receivers: [{name: none}]}")
    process = start_tool(
        "alertmanager",
        *(f"--config.file={folder}/config", f"--storage.path={folder}"),
        *(f"--web.listen-address=127.0.0.1:{port}", "--cluster.listen-address="),
    )
    url = f"http://127.0.0.1:{port}"
    await_answer(process, lambda: Web("test").request("GET", f"{url}/-/ready"))
    return url


@pytest.fixture
def scontrol(start_tool, tmp_path, monkeypatch):
    port, node_port = free_ports(2)
    settings = f"""
        ClusterName=test
        SlurmctldHost=localhost(127.0.0.1)
        SlurmctldPort={port}
        SlurmdPort={node_port}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        SlurmUser={getpass.getuser()}
        AuthType=auth/none
        CredType=cred/none
        StateSaveLocation={tmp_path}
        SlurmctldPidFile={tmp_path}/pid
        NodeName=gpu-[001-003] NodeAddr=127.0.0.1,127.0.0.1,127.0.0.1 State=CLOUD
        NodeName=gpu-004 NodeAddr=127.0.0.1 State=CLOUD Features=h100,gpusleuth_no_drain
        NodeSet=pool Nodes=gpu-[001-003]
        PartitionName=all Nodes=ALL
        PrivateData=cloud
        PluginDir={FOLDER.parent}/slurm-plugins
    """
    (tmp_path / "slurm.conf").write_text(settings)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    controller = start_tool("slurmctld", "-D")
    monkeypatch.setenv("PATH", f"{FOLDER}:{os.environ['PATH']}")

    def run(*arguments):
        done = subprocess.run(["scontrol", *arguments], capture_output=True, text=True)
        return done.stdout + done.stderr

    wait_until(lambda: "is UP" in run("ping"), 20, lambda: controller.output)
    yield run
    controller.stop()


@pytest.fixture(scope="session")
def kubernetes_api(start_tool, tmp_path_factory):
    """`ask` is an administrator. The user `act`, with the token `act`, has no rights at first."""
    folder = tmp_path_factory.mktemp("kubernetes")
    client, peer, port = free_ports(3)
    etcd, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    start_tool(
        *("etcd", f"--data-dir={folder}/etcd", f"--initial-cluster=default={peers}"),
        *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
    )
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    (folder / "tokens").write_text("admin,admin,1,system:masters\nact,act,2\n")
    server = start_tool(
        *("kube-apiserver", f"--etcd-servers={etcd}", f"--cert-dir={folder}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
        *(f"--token-auth-file={folder}/tokens", "--authorization-mode=RBAC"),
        *("--service-account-issuer=test", f"--service-account-key-file={folder}/key"),
        *(f"--service-account-signing-key-file={folder}/key", "--endpoint-reconciler-type=none"),
        *("--service-cluster-ip-range=10.0.0.0/24", "--disable-admission-plugins=ServiceAccount"),
        "--allow-privileged",
    )
    url, ca_file = f"https://127.0.0.1:{port}", folder / "apiserver.crt"

    def ask(method, path, body=None, **headers):
        headers["Authorization"] = "Bearer admin"
        return Web("test", Tls(ca_file=ca_file)).request(method, url + path, body, headers)

    await_answer(server, lambda: ask("GET", "/readyz"))
    return SimpleNamespace(url=url, ca_file=ca_file, ask=ask)
