"""The Compose stack and its images, as Compose itself reads them."""

import json
import re
import shutil
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
import yaml

from deploy.grafana.generate import DATASOURCE, FOLDER, PLUGIN_VERSION
from gpusleuth.config import load_config
from tests.deploy.conftest import ROOT, run


def composed(folder, *options):
    text = run("docker-compose", *options, "config", "--format=json", cwd=folder)
    return json.loads(text)["services"]


@pytest.fixture(scope="module")
def services(checkout):
    return composed(checkout, "--profile=demo")


def advertised(services):
    listeners = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    return dict(listener.split("://") for listener in listeners.split(","))


def mounted(service):
    """The checkout's files, by their paths in the container."""
    binds = [volume for volume in service["volumes"] if volume["type"] == "bind"]
    assert all(bind["read_only"] and Path(bind["source"]).exists() for bind in binds)
    return {bind["target"]: Path(bind["source"]) for bind in binds}


def provisioned(services, kind):
    (file,) = mounted(services["grafana"])[f"/etc/grafana/provisioning/{kind}"].iterdir()
    return yaml.safe_load(file.read_text())


def test_there_are_no_default_passwords(tmp_path):
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)
    assert "run make .env" in run("docker-compose", "config", cwd=tmp_path, refused=True)
    assert not re.search(r"PASSWORD:?-", (ROOT / "docker-compose.yml").read_text())


def test_passwords_are_private_distinct_and_never_replaced(checkout, services):
    before = (checkout / ".env").read_text()
    run("sh", "deploy/compose/passwords", cwd=checkout)
    assert (checkout / ".env").read_text() == before
    assert (checkout / ".env").stat().st_mode & 0o777 == 0o600
    assert len(set(re.findall(r"PASSWORD=(\w{48})\n", before))) == 4
    location = run("sh", "-c", ". ./.env; printenv GPUSLEUTH_STORE__LOCATION", cwd=checkout)
    assert f":{services['clickhouse']['environment']['CLICKHOUSE_PASSWORD']}@" in location


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}
    assert not any("network_mode" in service for service in services.values())


def test_services_have_health_checks_and_data_has_volumes(checkout):
    services = composed(checkout)
    assert all(service["healthcheck"]["test"] for service in services.values())
    volumes = [volume for service in services.values() for volume in service.get("volumes", ())]
    assert {each["source"]: each["target"] for each in volumes if each["type"] == "volume"} == {
        "kafka": services["kafka"]["environment"]["KAFKA_LOG_DIRS"],
        "clickhouse": "/var/lib/clickhouse",
        "grafana": "/var/lib/grafana",
    }


@pytest.mark.parametrize("name", ["stream", "act"])
def test_the_servers_are_configured_for_kafka_and_clickhouse(name, services, validated):
    service, login = services[name], services["clickhouse"]["environment"]
    file = service["environment"].get("GPUSLEUTH_CONFIG")
    config = validated(mounted(service)[file].read_text() if file else "", service["environment"])
    assert config.kafka.brokers == advertised(services)["INTERNAL"]
    assert config.store.label == "http://clickhouse:8123"
    assert config.store.username == login["CLICKHOUSE_USER"]
    assert config.store.password.reveal("") == login["CLICKHOUSE_PASSWORD"]
    port = getattr(config, name).listen.rpartition(":")[2]
    assert f":{port}/readyz" in service["healthcheck"]["test"][-1]


def test_the_host_reaches_the_broker_with_default_settings(services):
    (port,) = services["kafka"]["ports"]
    default = load_config().kafka.brokers
    assert advertised(services)["HOST"] == default == f"{port['host_ip']}:{port['published']}"


def test_images_are_pinned_and_kafka_is_the_version_that_is_tested(services):
    tested = re.findall(r"<version>(.*)</", (ROOT / "tests/services/kafka-pom.xml").read_text())[-1]
    assert services["kafka"]["image"] == f"apache/kafka:{tested}"
    assert re.fullmatch(r".*:\d+(\.\d+){3}", services["clickhouse"]["image"])
    assert re.fullmatch(r".*:\d+(\.\d+){2}", services["grafana"]["image"])


def test_the_default_image_gets_every_linked_folder_and_does_not_run_as_root():
    admitted = (ROOT / ".dockerignore").read_text().split()
    linked = {f"!{path.name}" for path in (ROOT / "gpusleuth").iterdir() if path.is_symlink()}
    assert linked
    assert linked <= set(admitted)
    last_stage = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert re.search(r"AS server$.*^USER [1-9]\d*$", last_stage, re.MULTILINE | re.DOTALL)


def test_grafana_logs_in_to_the_store_as_the_read_only_account(services):
    (source,) = provisioned(services, "datasources")["datasources"]
    login, database = source["jsonData"], load_config().store.database
    users = ET.parse(mounted(services["clickhouse"])["/etc/clickhouse-server/users.d/reader.xml"])
    account = users.find(f"users/{login['username']}")
    variable = account.find("password").get("from_env")
    assert source["secureJsonData"] == {"password": f"${variable}"}
    server, client = (services[name]["environment"] for name in (login["host"], "grafana"))
    assert server[variable] == client[variable] != server["CLICKHOUSE_PASSWORD"]
    assert login["defaultDatabase"] == database
    assert account.findtext("grants/query") == f"GRANT SELECT ON {database}.*"


def test_grafana_gets_the_dashboards_and_the_plugin_that_they_are_made_for(services):
    (source,) = provisioned(services, "datasources")["datasources"]
    (provider,) = provisioned(services, "dashboards")["providers"]
    variables = services["grafana"]["environment"]
    assert DATASOURCE.items() <= source.items()
    assert variables["GF_PLUGINS_PREINSTALL_SYNC"] == f"{source['type']}@{PLUGIN_VERSION}"
    home = Path(variables["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert str(home.parent) == provider["options"]["path"]
    assert mounted(services["grafana"])[str(home.parent)].samefile(FOLDER)
    assert (FOLDER / home.name).exists()
