"""ship, stream and act on Apache Kafka, set up as docker-compose.nodes.yml and the manual say."""

import re
import shlex
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from confluent_kafka import admin

from tests.conftest import skipped_when_missing
from tests.deploy.conftest import DEPLOY, ROOT, run
from tests.deploy.test_compose import composed, mounted
from tests.services.kafka import LocalKafka
from tests.services.processes import free_ports, wait_until


def documented_rights():
    """As (user, operation, kind, name), from the table under "Topic ACLs"."""
    table = (ROOT / "docs/deployment.md").read_text().partition("## Topic ACLs")[2]
    for user, *cells in re.findall(r"(?m)^\| `(\w+)` \|(.*)\|(.*)\|(.*)\|(.*)\|(.*)\|$", table):
        columns = ["READ TOPIC", "WRITE TOPIC", "CREATE TOPIC", "READ GROUP", "DESCRIBE GROUP"]
        for column, cell in zip(columns, cells, strict=True):
            for name in re.findall(r"`([\w.]+)`", cell.replace("CLUSTER", "default")):
                yield user, *column.split(), f"gpusleuth.{name}"


def grant(address, rights):
    client = admin.AdminClient({"bootstrap.servers": address})
    bindings = [
        admin.AclBinding(kind, name, "LITERAL", f"User:{user}", "*", operation, "ALLOW")
        for user, operation, kind, name in rights
    ]
    for outcome in client.create_acls(bindings).values():
        outcome.result()


def page(port, path):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}") as answer:
        return answer.read().decode()
    return ""


@pytest.fixture(scope="module")
def services(checkout):
    run("sh", "deploy/compose/admit-nodes", "127.0.0.1", cwd=checkout)
    return composed(checkout, "--profile=demo")


@pytest.fixture(scope="module")
def login(services, checkout, tmp_path_factory):
    """Gives a user's `kafka` section. The others share the password of `ship`."""
    password = (checkout / ".tls/kafka-password").read_text().strip()
    variables = services["kafka"]["environment"].items()
    given = {name[6:].lower().replace("_", "."): value for name, value in variables}
    wanted = ("listener.name.", "listener.security.", "authorizer.", "super.")
    settings = {key: value for key, value in given.items() if key.startswith(wanted)}
    settings["listener.security.protocol.map"] += ",PLAINTEXT:PLAINTEXT"
    key = "listener.name.nodes.ssl.keystore.location"
    settings[key] = mounted(services["kafka"])[settings[key]]
    key = "listener.name.nodes.plain.sasl.jaas.config"
    others = "".join(f' user_{user}="{password}"' for user in ("stream", "act", "operator"))
    settings[key] = settings[key].replace(";", f"{others};")
    (port,), folder = free_ports(), tmp_path_factory.mktemp("kafka")
    with skipped_when_missing(), LocalKafka(folder, {"NODES": port}, settings) as broker:
        grant(broker.address, documented_rights())

        def section(user):
            text = (DEPLOY / "systemd/ship.yaml").read_text()
            kafka = yaml.safe_load(text.replace("/etc/gpusleuth", f"{checkout}/.tls"))["kafka"]
            kafka["sasl"]["username"] = user
            return kafka | {"brokers": f"127.0.0.1:{port}"}

        yield section


def test_the_override_opens_one_port_and_grants_the_documented_rights(services):
    assert sorted(port["target"] for port in services["kafka"]["ports"]) == [9092, 9094]
    assert services["acls"]["image"] == services["kafka"]["image"]
    command = shlex.join(services["acls"]["command"])
    assert "User:ship --operation Write" in command
    granted = {("ship", "WRITE", "TOPIC", name) for name in re.findall(r"--topic (\S+)", command)}
    assert granted == {right for right in documented_rights() if right[0] == "ship"}


def test_the_documented_rights_suffice_and_the_rules_metrics_exist(
    services, login, own_clickhouse, start_gpusleuth, run_gpusleuth, tmp_path
):
    def as_user(user):
        config = {
            "kafka": login(user),
            "store": {"location": own_clickhouse.url},
            "stream": {"partitions": 1},
            "ship": {"journal": False, "kernel_log": False},
            "act": {"receivers": {"ops": {"webhook": {"url": f"http://127.0.0.1:{unused}"}}}},
        }
        (file := tmp_path / f"{user}.yaml").write_text(yaml.safe_dump(config))
        return {"GPUSLEUTH_CONFIG": file}

    def start(part, sign, path):
        process = start_gpusleuth(part, "--listen", str(ports[part]), env=as_user(part))
        wait_until(lambda: sign in page(ports[part], path) or not process.running, 60)
        assert process.running, process.output
        return process

    unused, *numbers = free_ports(4)
    ports = dict(zip(("stream", "act", "ship"), numbers, strict=True))
    running = [start("stream", "ok", "readyz"), start("act", "act_active 1", "metrics")]
    running.append(start("ship", "ok", "readyz"))

    *shell, loop = services["demo"]["entrypoint"]
    loop = loop.replace("$$", "$").replace("/incidents", str(*mounted(services["demo"]).values()))
    path = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    run(*shell, loop, env=as_user("ship") | path)
    wait_until(lambda: re.search(r"verdicts_total [2-9]", page(ports["stream"], "metrics")))
    silence = ("act", "silence", "gpu-001", "--for", "1h", "--reason", "test")
    assert run_gpusleuth(*silence, env=as_user("operator")).returncode == 0
    assert run_gpusleuth(*silence, env=as_user("ship")).returncode == 2

    served = re.findall(r"(?m)^\w+", "".join(page(port, "metrics") for port in ports.values()))
    used = re.findall(r"gpusleuth_\w+", (DEPLOY / "prometheus/rules.yml").read_text())
    assert set(used) - set(served) == set()
    assert [process.stop() for process in running] == [0, 0, 0]
    assert not any("authoriz" in process.output.lower() for process in running)
