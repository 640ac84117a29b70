"""Slurm, through `scontrol`. No shell is involved."""

import re
import shutil
import subprocess

from gpusleuth.act.schedulers.interface import Node
from gpusleuth.act.web import RefusedError, UnavailableError
from gpusleuth.schemas.errors import UserError

OPT_OUT_FEATURE = "gpusleuth_no_drain"
_COMMAND_SECONDS = 30
_REFUSALS = re.compile(r"not found|invalid (node|user)|access/permission denied", re.IGNORECASE)


def _field(description: str, name: str) -> str:
    """The first, since a reason or a comment, which come last, may hold anything."""
    found = re.search(rf"(?:^|\s){name}=(\S*)", description)
    return found[1] if found else ""


class Slurm:
    def __init__(self) -> None:
        if not (path := shutil.which("scontrol")):
            raise UserError("act.drain.scheduler is slurm, but scontrol is not on the PATH")
        self._path = path

    def look(self, name: str) -> Node:
        description = self._scontrol("show", "node", name)
        # A node set's name would stand for many nodes.
        if re.findall(r"(?m)^NodeName=(\S+)", description) != [name]:
            raise RefusedError(f"Slurm does not know {name} as one node")
        states = set(re.findall("[A-Z_]+", _field(description, "State")))
        objection = None
        if OPT_OUT_FEATURE in _field(description, "AvailableFeatures").split(","):
            objection = f"it has the feature {OPT_OUT_FEATURE}"
        elif states & {"MAINT", "MAINTENANCE"}:
            objection = "it is in a maintenance reservation"
        is_drained = any(state.startswith(("DRAIN", "FAIL")) for state in states)
        reason = re.search(r"\bReason=(gpusleuth: [^[\n]*)", description)
        return Node(name, objection, is_drained, reason[1].strip() if reason else "")

    def drain(self, node: Node, reason: str) -> str:
        if not node.is_drained:
            self._scontrol("update", f"NodeName={node.name}", "State=DRAIN", f"Reason={reason}")
        return ""

    def _scontrol(self, *arguments: str) -> str:
        try:
            done = subprocess.run(
                [self._path, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_COMMAND_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise UnavailableError(f"scontrol did not answer in {_COMMAND_SECONDS} s") from None
        except OSError as error:
            raise UnavailableError(f"cannot run scontrol: {error.strerror}") from error
        if done.returncode:
            said = (
                " ".join((done.stderr + done.stdout).split())[:200] or f"status {done.returncode}"
            )
            raise (RefusedError if _REFUSALS.search(said) else UnavailableError)(
                f"scontrol: {said}"
            )
        return done.stdout
