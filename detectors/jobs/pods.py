"""Ties Kubernetes pods to jobs and to nodes. Inside a pod, the host name is the pod's."""

import re
from collections.abc import Sequence

import msgspec

from gpusleuth.schemas.findings import Finding

POD_KINDS = ("pod_placed", "pod_state")

_ROLE = re.compile(r"-(?:master|worker|launcher|head|node|trainer|chief)(?:-[\w-]*)?$")
_REPLICA = re.compile(r"(?:-\d+)+(?:-[a-z0-9]{5})?$|(?:-[a-z0-9]{8,10})?-[a-z0-9]{5}$")
_CONTAINER_HOST = re.compile(r"[0-9a-f]{12}|.+-(?:master|worker|launcher|head)-\d+(?:-\w{5})?")


def workload_of(pod: str) -> str:
    """The name that a job's pods share."""
    return _ROLE.sub("", pod) if _ROLE.search(pod) else _REPLICA.sub("", pod)


class Placement:
    def __init__(self, findings: Sequence[Finding]) -> None:
        placed = [found for found in findings if found.kind in POD_KINDS and found.node]
        self._nodes = {found.pod: found.node for found in placed if found.pod}
        self._pods = {found.pod for found in findings if found.pod}
        self.addresses = {str(f.details.get("address")): f.node for f in placed}

    def node_of(self, host: str) -> str:
        return self._nodes.get(host) or host

    def is_container(self, host: str) -> bool:
        """Whether the name is a pod's or a container's, and so says nothing of the machine."""
        return host in self._pods or bool(_CONTAINER_HOST.fullmatch(host))

    def on_node(self, found: Finding) -> Finding:
        """The finding with its pod's node in place of the pod's name."""
        if found.node in self._nodes:
            return msgspec.structs.replace(found, node=self._nodes[found.node], pod=found.node)
        if found.node is None and found.pod in self._nodes:
            return msgspec.structs.replace(found, node=self._nodes[found.pod])
        return found
