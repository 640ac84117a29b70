"""Patterns that a site adds: log signatures from its config, and other packages' plug-ins."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from importlib.metadata import entry_points
from typing import ParamSpec, TypeVar

from gpusleuth.detectors.hardware.fault import Fault
from gpusleuth.detectors.hardware.machines import Machines, machine_of
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.settings import SiteSignature
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, name_culprits
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.findings import Role
from gpusleuth.schemas.verdict import Culprit

ENTRY_POINT_GROUP = "gpusleuth.patterns"

P = ParamSpec("P")
T = TypeVar("T")


def _explain(kind: str, title: str, job: Job, machines: Machines) -> Hypothesis | None:
    if not (seen := job.causes(kind)):
        return None
    culprits = job.culprits_of(seen)
    if not culprits or job.is_most_ranks(len(culprits)):
        return Hypothesis(title, [], [cite(seen[0])])
    return Hypothesis(f"{title} ({name_culprits(culprits)})", culprits, [cite(seen[0])])


def _find_faults(kind: str, title: str, machines: Machines) -> Iterator[Fault]:
    for found in machines.of(kind):
        yield Fault(f"{title} ({machine_of(found)})", Culprit(found.node, pci=found.pci), [found])


def pattern_from_config(entry: SiteSignature, known: Mapping[str, Pattern]) -> Pattern:
    """A new pattern, or a known one with another spelling; what the entry sets overrides."""
    from_job = entry.log == "job"
    base = known.get(entry.pattern) or Pattern(
        id=entry.pattern,
        title=f"A log says: {entry.contains}",
        severity="critical",
        # The site's own word on a message outranks the general reading of it as a crash.
        depth=Depth.RESOURCE + 5 if from_job else Depth.HARDWARE,
        remedy=Remedy("drain_node" if entry.drain else "investigate", "Read the cited line."),
        runbook="",
    )
    # A kernel signature matches from the start of the message.
    regex = entry.regex or ("" if from_job else ".*?") + re.escape(entry.contains)
    kind, title = f"site/{entry.pattern}/{entry.log}/{regex}", entry.summary or base.title
    signature = Signature(
        kind,
        (entry.contains,),
        regex,
        Role.FATAL if entry.fatal else Role.CLUE,
        entry.log,
    )
    drain = base.remedy.drain if entry.drain is None else entry.drain
    remedy = dataclasses.replace(base.remedy, text=entry.action or base.remedy.text, drain=drain)
    # Text found anywhere in a kernel line may be the name of a user's program.
    if drain and not from_job and not entry.regex:
        remedy = Remedy("inspect_node", f"Confirm it on the node. If it is there: {remedy.text}")
    return dataclasses.replace(
        base,
        title=title,
        severity=entry.severity or base.severity,
        remedy=remedy,
        signatures=(signature,),
        explain=partial(_explain, kind, title) if from_job else None,
        find_faults=None if from_job else partial(_find_faults, kind, title),
    )


def _blamed_on(name: str, function: Callable[P, T]) -> Callable[P, T]:
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise UserError(f"the plug-in {name} failed: {error!r}") from error

    return call


@cache
def plugin_patterns() -> list[Pattern]:
    patterns = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        pattern = _blamed_on(entry.value, entry.load)()
        if not isinstance(pattern, Pattern):
            raise UserError(f"the plug-in {entry.value} is not a gpusleuth.plugin.Pattern")
        if pattern.explain:
            pattern = dataclasses.replace(pattern, explain=_blamed_on(entry.value, pattern.explain))
        if find := pattern.find_faults:
            listed = _blamed_on(entry.value, lambda machines, find=find: list(find(machines)))
            pattern = dataclasses.replace(pattern, find_faults=listed)
        patterns.append(pattern)
    return patterns
