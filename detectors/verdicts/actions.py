"""Turns a remedy into the action of one verdict, with the scheduler's own command."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from gpusleuth.schemas.verdict import Action, Culprit

# Names come from logs. One that could be an option, a range or Slurm's ALL gets no command.
_HOST = re.compile(r"(?!all$)[a-z0-9][a-z0-9._-]{0,252}", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Remedy:
    kind: str
    text: str
    # Takes the culprit's node out of service, if the machine's own records show the fault.
    drain: bool = False
    # May hold {job}, {node} and {pod}, and is left out if one of them is not known.
    command: str | None = None
    kubernetes_command: str | None = None
    # Recommends the drain on the job's word alone, for a fault that leaves no other trace.
    on_job_evidence: bool = False


@dataclass(frozen=True)
class Setting:
    """What a command needs to know of where the job runs."""

    scheduler: str
    job: str | None = None
    pod: str | None = None


def is_plain_name(name: str) -> bool:
    return bool(_HOST.fullmatch(name))


def _drain_command(scheduler: str, nodes: Sequence[str], reason: str) -> str | None:
    if not nodes or not all(map(is_plain_name, nodes)):
        return None
    if scheduler == "kubernetes":
        return f"kubectl drain {' '.join(nodes)} --ignore-daemonsets --delete-emptydir-data"
    return f"scontrol update NodeName={','.join(nodes)} State=DRAIN Reason={shlex.quote(reason)}"


def _filled(template: str | None, names: dict[str, str | None]) -> str | None:
    command = template
    for placeholder, name in names.items():
        if command and f"{{{placeholder}}}" in command:
            usable = name and is_plain_name(name)
            command = command.replace(f"{{{placeholder}}}", name or "") if usable else None
    return command


def action_for(
    remedy: Remedy, pattern: str, culprits: Sequence[Culprit], setting: Setting, trusted: bool
) -> Action:
    nodes = sorted({culprit.node for culprit in culprits if culprit.node})
    names = {"job": setting.job, "pod": setting.pod, "node": nodes[0] if nodes else None}
    in_pods = setting.scheduler == "kubernetes"
    if remedy.drain and (trusted or (remedy.on_job_evidence and nodes)):
        reason = " ".join(["gpusleuth:", pattern, *(c.pci for c in culprits[:1] if c.pci)])
        command = _drain_command(setting.scheduler, nodes, reason)
        return Action(remedy.kind, True, remedy.text, command)
    if remedy.drain:
        text = (
            "Only the job's own output shows this fault. Confirm it on the node;"
            f" if it is there: {remedy.text[:1].lower()}{remedy.text[1:]}"
        )
        check = "kubectl describe node {node}" if in_pods else "ssh {node} journalctl -k -p warning"
        return Action("inspect_node", False, text, _filled(check, names))
    template = remedy.kubernetes_command if in_pods else remedy.command
    return Action(remedy.kind, False, remedy.text, _filled(template, names))


def example_command(remedy: Remedy, pattern: str, scheduler: str) -> str | None:
    setting = Setting(scheduler, "JOB", "POD")
    return action_for(remedy, pattern, [Culprit("NODE")], setting, trusted=True).command
