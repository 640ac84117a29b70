import json
import os
import tomllib

import pytest
import yaml

from gpusleuth.act.web import Web
from gpusleuth.schemas.security import Tls
from tests.act.rig import Rig, gpu_fault
from tests.deploy.conftest import DEPLOY, ROOT, run
from tests.services.processes import GPUSLEUTH, SAMPLERS_OFF, wait_until

CHART = DEPLOY / "helm/gpusleuth"
LEAST = ["config.kafka.brokers=kafka:9092", "config.store.location=http://clickhouse:8123"]
DRAINING = [*LEAST, "config.act.drain.dry_run=false", "config.act.drain.evict=true"]
VALUES = {
    "least": LEAST,
    "documented": [],
    "privileged": [*DRAINING, "ship.privileged=true", "ship.hostNetwork=true", "act.replicas=2"],
    "nodes only": [LEAST[0], "stream.enabled=false", "act.enabled=false", "config.ship.probes=off"],
}


def setting(values):
    return [f"--set={each}" for each in values]


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    """With no values, it takes the manual's."""
    manual = (ROOT / "docs/deployment.md").read_text()
    example = tmp_path_factory.mktemp("helm") / "values.yaml"
    example.write_text(manual.partition("# values.yaml\n")[2].partition("```")[0])

    def render(values, namespace="gpusleuth"):
        given = setting(values) or ["--values", example]
        text = run("helm", "template", "gpusleuth", CHART, "--namespace", namespace, *given)
        found = filter(None, yaml.load_all(text, yaml.CSafeLoader))
        return {(each["kind"], each["metadata"]["name"]): each for each in found}

    return render


def config_of(objects, part):
    return objects["ConfigMap", f"gpusleuth-{part}"]["data"]["gpusleuth.yaml"]


def shipper(objects):
    return objects["DaemonSet", "gpusleuth-ship"]["spec"]["template"]["spec"]["containers"][0]


def create(api, manifest, dry_run=False):
    version, space = manifest["apiVersion"], manifest["metadata"].get("namespace")
    path = ("/api/" if version == "v1" else "/apis/") + version
    path += f"/namespaces/{space}" if space else ""
    query = "fieldValidation=Strict" + "&dryRun=All" * dry_run
    answer = api.ask("POST", f"{path}/{manifest['kind'].lower()}s?{query}", manifest)
    assert answer.status == 201, answer


def core(kind, name, spec=None, **metadata):
    manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **metadata}}
    return manifest | {"spec": spec or {}}


def test_the_chart_lints_and_has_the_version_of_the_package():
    run("helm", "lint", "--strict", CHART, *setting([*LEAST, "prometheus.enabled=true"]))
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["version"] == chart["appVersion"] == version


@pytest.mark.parametrize("name", VALUES)
def test_gpusleuth_and_the_api_server_accept_what_is_rendered(
    name, render, validated, kubernetes_api
):
    objects = render(VALUES[name], "default")
    for (kind, _), manifest in objects.items():
        if kind in ("DaemonSet", "Deployment"):
            (container,) = manifest["spec"]["template"]["spec"]["containers"]
            part = container["name"]
            variables = {each["name"]: each.get("value", "a.example") for each in container["env"]}
            listen = getattr(validated(config_of(objects, part), variables), part).listen
            assert listen == f"0.0.0.0:{container['ports'][0]['containerPort']}"
        if kind not in ("PodMonitor", "PrometheusRule"):  # the operator defines those
            create(kubernetes_api, manifest, dry_run=True)


def test_stream_and_act_meet_the_restricted_standard(render, kubernetes_api):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    create(kubernetes_api, core("Namespace", "strict", labels=labels))
    objects = render([], "strict")
    for part in ("stream", "act"):
        pod = objects["Deployment", f"gpusleuth-{part}"]["spec"]["template"]["spec"]
        create(kubernetes_api, core("Pod", part, pod, namespace="strict"), dry_run=True)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("config.kafka.brokers=", "set config.kafka.brokers"),
        ("config.store.location=", "set config.store.location"),
        ("config.store.location=http://me:secret@clickhouse", "location"),
        ("config.store.password=secret", "password"),
        ("config.store.password.file=/etc/gpusleuth/secrets/store", "existingSecret"),
        ("config.act.receivers.oncall.pagerduty.routing_key=secret", "routing_key"),
        ("config.act.drain.dry_run=no", "dry_run"),
        ("config.ship.journal=false", "Xids"),
        ("ship.kafkaUser=ship", "config.kafka.sasl"),
        ("stream.replica=2", "replica"),
    ],
)
def test_bad_values_are_refused(value, complaint):
    assert complaint in run("helm", "template", CHART, *setting([*LEAST, value]), refused=True)


def test_nodes_get_neither_the_store_nor_the_receivers(render):
    objects = render([])
    config = yaml.safe_load(config_of(objects, "ship"))
    assert set(config) == {"cluster", "kafka", "ship"}
    assert config["kafka"]["sasl"]["username"] == "ship"
    volumes = objects["DaemonSet", "gpusleuth-ship"]["spec"]["template"]["spec"]["volumes"]
    assert [v["secret"]["secretName"] for v in volumes if "secret" in v] == ["gpusleuth-ship"]
    assert "act" not in yaml.safe_load(config_of(objects, "stream"))


def test_dashboards_and_rules_arrive_whole(render, tmp_path):
    more = ["prometheus.enabled=true", "prometheus.runbookUrl=https://wiki.example/gpu"]
    objects = render([*LEAST, *more, "act.enabled=false"])
    for file in (DEPLOY / "grafana/dashboards").iterdir():
        (text,) = objects["ConfigMap", f"gpusleuth-dashboard-{file.stem}"]["data"].values()
        assert json.loads(text) == json.loads(file.read_text())
    rules = objects["PrometheusRule", "gpusleuth-rules"]["spec"]
    assert [group["name"] for group in rules["groups"]] == ["gpusleuth-ship", "gpusleuth-stream"]
    text = yaml.safe_dump(rules)
    assert "https://wiki.example/gpu#stream-down" in text
    (tmp_path / "rules.yml").write_text(text)
    run("promtool", "check", "rules", tmp_path / "rules.yml")


@pytest.mark.parametrize("dry_run", [True, False])
def test_act_has_the_rights_to_drain_only_when_that_is_on(dry_run, render, kubernetes_api):
    api, space = kubernetes_api, "dry" if dry_run else "wet"
    objects = render(LEAST if dry_run else DRAINING, space)
    create(api, core("Namespace", space))
    for (kind, _), manifest in objects.items():
        if kind in ("ServiceAccount", "ClusterRole", "ClusterRoleBinding"):
            create(api, manifest)
    create(api, core("Node", node := f"{space}.example"))
    container = {"name": "c", "image": "i", "resources": {"limits": {"nvidia.com/gpu": 8}}}
    create(api, core("Pod", "job", {"nodeName": node, "containers": [container]}, namespace=space))
    account = f"/api/v1/namespaces/{space}/serviceaccounts/gpusleuth-act"
    token = api.ask("POST", f"{account}/token", {"spec": {}}).checked()["status"]["token"]

    access = {"url": api.url, "token": token, "tls": {"ca_file": api.ca_file}}
    drain = yaml.safe_load(config_of(objects, "act"))["act"]["drain"] | {"kubernetes": access}
    rig = Rig(drain=drain).hear(gpu_fault(space))
    wanted = "dry_run" if dry_run else "drained"
    wait_until(lambda: wanted in dict(rig.run(5).audited("drain")), 10, rig.audit)
    assert dry_run or ("drained", "pods evicted: 1") in rig.audited("drain")
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
    web = Web("test", Tls(ca_file=api.ca_file))
    patched = web.request("PATCH", f"{api.url}/api/v1/nodes/{node}", {}, headers)
    assert patched.status == (403 if dry_run else 200)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root has capabilities to give up")
def test_the_shippers_capabilities_load_the_probes(render):
    def probes(values):
        granted = shipper(render(values))["securityContext"]["capabilities"]["add"]
        only = ",".join(["-all", *(f"+{name.lower()}" for name in granted)])
        command = ["setpriv", f"--bounding-set={only}", *GPUSLEUTH, "check", "--json"]
        on = SAMPLERS_OFF | {"GPUSLEUTH_SHIP__PROBES": "auto"}
        checks = json.loads(run("sh", "-c", '"$@" || true', "sh", *command, env=on))["checks"]
        return next(check["state"] for check in checks if check["name"] == "probes")

    assert probes(LEAST) == "ok"
    assert probes([*LEAST, "config.ship.probes=off"]) != "ok"
