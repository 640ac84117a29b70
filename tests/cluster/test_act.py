from gpusleuth.act.web import Web
from tests.act.rig import SLURM, Rig, gpu_fault, hang
from tests.services.processes import wait_until

RBAC = "/apis/rbac.authorization.k8s.io/v1"


def test_alertmanager_holds_one_alert_through_revisions_and_restarts(alertmanager_url):
    def firing():
        alerts = Web("test").request("GET", f"{alertmanager_url}/api/v2/alerts").checked()
        return [(each["labels"]["severity"], each["annotations"]["summary"]) for each in alerts]

    rig = Rig(receivers={"am": {"alertmanager": {"url": alertmanager_url}}})
    rig.hear(hang(severity="warning")).restart()
    rig.hear(hang(severity="warning", revision=2, pattern="cuda_oom", summary="No memory")).run(70)
    assert firing() == [("warning", "cuda_oom: No memory")]
    rig.hear(hang(revision=3))
    assert firing() == [("critical", "nccl_hang: Rank 3 never arrived")]
    rig.hear(hang(revision=4, status="resolved"))
    assert firing() == []


def test_slurm_drains_the_node_and_no_other(scontrol):
    scontrol("update", "NodeName=gpu-002", "State=DRAIN", "Reason=new fan")
    nodes = ["gpu-001", "gpu-002", "gpu-004", "gpu-005", "pool"]
    rig = Rig(drain=SLURM).hear(*map(gpu_fault, nodes))
    last = {row["target"]: row["outcome"] for row in rig.audit}
    assert list(map(last.get, nodes)) == ["drained", "drained", "held", "failed", "failed"]
    shown = [scontrol("show", "node", f"gpu-00{number}") for number in (1, 2, 3, 4)]
    assert ["DRAIN" in each for each in shown] == [True, True, False, False]
    assert "Reason=gpusleuth: gpu_off_bus fault-gpu-001 [" in shown[0]
    assert "Reason=new fan" in shown[1]


def test_kubernetes_cordons_and_evicts_with_the_documented_rights(kubernetes_api):
    api, rules = kubernetes_api, [("nodes", "get list patch"), ("pods", "list")]

    def create(path, name, labels=None, **rest):
        api.ask("POST", path, {"metadata": {"name": name, "labels": labels or {}}} | rest).checked()

    rules = [
        {"apiGroups": [""], "resources": [resource], "verbs": verbs.split()}
        for resource, verbs in [*rules, ("pods/eviction", "create")]
    ]
    create(f"{RBAC}/clusterroles", "act", rules=rules)
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "act"}
    user = {"kind": "User", "name": "act"}
    create(f"{RBAC}/clusterrolebindings", "act", roleRef=role, subjects=[user])
    create("/api/v1/namespaces", "ml")
    for name in ("a.ec2.internal", "b"):
        create("/api/v1/nodes", name)
    create("/api/v1/nodes", "c", {"gpusleuth/drain": "false"})
    pods = "/api/v1/namespaces/ml/pods"
    for name, node, gpus in [
        ("hit", "a.ec2.internal", 8),
        ("web", "a.ec2.internal", 0),
        ("far", "b", 8),
    ]:
        container = {"name": "c", "image": "i", "resources": {"limits": {"nvidia.com/gpu": gpus}}}
        create(pods, name, spec={"nodeName": node, "containers": [container]})

    access = {"url": api.url, "token": "act", "tls": {"ca_file": api.ca_file}}
    drain = {"scheduler": "kubernetes", "dry_run": False, "evict": True, "kubernetes": access}
    rig = Rig(drain=drain).hear(gpu_fault("a"), gpu_fault("c"))
    wait_until(lambda: ("drained", "pods evicted: 1") in rig.run(5).audited("drain"), 10, rig.audit)

    nodes = api.ask("GET", "/api/v1/nodes").checked()["items"]
    assert [node["spec"].get("unschedulable") for node in nodes] == [True, None, None]
    assert nodes[0]["metadata"]["annotations"]["gpusleuth/reason"].endswith("gpu_off_bus fault-a")
    listed = [pod["metadata"] for pod in api.ask("GET", pods).checked()["items"]]
    assert [pod["name"] for pod in listed if "deletionTimestamp" not in pod] == ["far", "web"]
