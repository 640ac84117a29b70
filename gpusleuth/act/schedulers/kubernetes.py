"""Kubernetes: cordons a node, and can evict the pods that hold its GPUs."""

import os
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from gpusleuth.act.schedulers.interface import Node
from gpusleuth.act.settings import KubernetesSettings
from gpusleuth.act.web import Answer, RefusedError, UnavailableError, Web
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.security import Secret, Tls
from gpusleuth.shippers.live.samplers.kubernetes.api import ACCOUNT, server_url
from gpusleuth.shippers.live.samplers.kubernetes.rows import gpu_containers

OPT_OUT_LABEL = "gpusleuth/drain"
REASON_ANNOTATION = "gpusleuth/reason"
_KEY = "act.drain.kubernetes"
_NAMES_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
_PAGE = 200
_CONFLICT, _GONE, _OVER_BUDGET = 409, 404, 429


def _may_evict(pod: dict[str, Any]) -> bool:
    metadata = pod["metadata"]
    owners = {owner.get("kind") for owner in metadata.get("ownerReferences", ())}
    return (
        not owners & {"DaemonSet", "Node"}  # a static pod's owner is its node
        and metadata["namespace"] != "kube-system"
        and pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
        and bool(gpu_containers(pod))
    )


class Kubernetes:
    def __init__(self, settings: KubernetesSettings, *, evict: bool) -> None:
        url, self._token, tls = settings.url, settings.token, settings.tls
        if url is None:
            if not os.environ.get("KUBERNETES_SERVICE_HOST"):
                raise UserError(f"{_KEY}.url: needed outside a pod")
            url, self._token = server_url(), self._token or Secret(file=ACCOUNT / "token")
            tls = tls or Tls(ca_file=ACCOUNT / "ca.crt")
        self._url, self._evict = url, evict
        self._web = Web(_KEY, tls, by_proxy=False)
        self._web.check(url, self._login())

    def look(self, name: str) -> Node:
        answer = self._ask("GET", f"nodes/{quote(name.lower())}")
        if answer.status == _GONE:
            answer = self._ask("GET", f"nodes/{quote(self._full_name(name.lower()))}")
        node = answer.checked()
        try:
            metadata = node["metadata"]
            opts_out = metadata.get("labels", {}).get(OPT_OUT_LABEL, "").lower() == "false"
            return Node(
                metadata["name"],
                f"it has the label {OPT_OUT_LABEL}=false" if opts_out else None,
                bool(node.get("spec", {}).get("unschedulable")),
                metadata.get("annotations", {}).get(REASON_ANNOTATION, ""),
                metadata["resourceVersion"],
            )
        except (KeyError, TypeError, AttributeError):
            raise RefusedError(f"{self._url} does not answer like Kubernetes") from None

    def drain(self, node: Node, reason: str) -> str:
        if not node.is_drained:
            # With its version, so that a label set since the look is not overlooked.
            metadata = {"resourceVersion": node.version, "annotations": {REASON_ANNOTATION: reason}}
            patch = {"metadata": metadata, "spec": {"unschedulable": True}}
            form = {"Content-Type": "application/merge-patch+json"}
            answer = self._ask("PATCH", f"nodes/{quote(node.name)}", patch, form)
            if answer.status == _CONFLICT:
                raise UnavailableError(f"{node.name} changed meanwhile")
            answer.checked()
        return self._evict_from(node.name) if self._evict else ""

    def _evict_from(self, node: str) -> str:
        evicted, stayed = 0, []
        for pod in filter(_may_evict, list(self._list("pods", f"spec.nodeName={node}"))):
            name, space = pod["metadata"]["name"], pod["metadata"]["namespace"]
            eviction = {
                **{"apiVersion": "policy/v1", "kind": "Eviction"},
                "metadata": {"name": name, "namespace": space},
                # A StatefulSet's next pod has the same name, on another node.
                "deleteOptions": {"preconditions": {"uid": pod["metadata"]["uid"]}},
            }
            path = f"namespaces/{quote(space)}/pods/{quote(name)}/eviction"
            answer = self._ask("POST", path, eviction)
            if answer.status == _OVER_BUDGET:
                stayed.append(f"{space}/{name}")
            elif answer.status not in (_GONE, _CONFLICT):
                answer.checked()
                evicted += 1
        return f"pods evicted: {evicted}" + (
            f"; kept by a disruption budget: {', '.join(stayed)}" if stayed else ""
        )

    def _full_name(self, short: str) -> str:
        """Verdicts name a node without its domain."""
        names = [node["metadata"]["name"] for node in self._list("nodes", form=_NAMES_ONLY)]
        alike: list[str] = [name for name in names if name.partition(".")[0] == short]
        if len(alike) != 1:
            raise RefusedError(f"Kubernetes has {len(alike) or 'no'} nodes named {short}")
        return alike[0]

    def _list(self, kind: str, selector: str = "", form: str = "application/json") -> Iterator[Any]:
        query: dict[str, object] = {"limit": _PAGE, "fieldSelector": selector}
        while True:
            page = self._ask("GET", f"{kind}?{urlencode(query)}", None, {"Accept": form}).checked()
            if not isinstance(page, dict):
                raise RefusedError(f"{self._url} does not answer like Kubernetes")
            yield from page.get("items") or ()
            if not (rest := page.get("metadata", {}).get("continue")):
                return
            query["continue"] = rest

    def _ask(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] = {}
    ) -> Answer:
        url = f"{self._url}/api/v1/{path}"
        return self._web.request(method, url, body, self._login() | dict(headers))

    def _login(self) -> dict[str, str]:
        """Read each time, since the kubelet renews it."""
        token = self._token and self._token.reveal(f"{_KEY}.token").strip()
        return {"Authorization": f"Bearer {token}"} if token else {}
