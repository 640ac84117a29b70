"""Writes the verdicts for a job, a machine, or a set of saved files."""

import hashlib
from collections.abc import Sequence

from gpusleuth.detectors.catalog import Catalog
from gpusleuth.detectors.hardware.arbitration import (
    Ruling,
    find_faults,
    worth_a_verdict,
)
from gpusleuth.detectors.hardware.fault import Proof
from gpusleuth.detectors.hardware.folding import MachineFault
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import only
from gpusleuth.detectors.jobs.saved import jobs_in
from gpusleuth.detectors.pattern import Depth
from gpusleuth.detectors.settings import DetectSettings
from gpusleuth.detectors.verdicts.actions import Setting, action_for
from gpusleuth.detectors.verdicts.arbitration import SEVERITIES, arbitrate
from gpusleuth.detectors.verdicts.scene import scene_of
from gpusleuth.detectors.verdicts.timeline import timeline_of_fault
from gpusleuth.detectors.verdicts.wording import cite, counted, sentence
from gpusleuth.schemas.findings import Finding, RankSnapshot
from gpusleuth.schemas.notation import format_ranks, parse_ranks
from gpusleuth.schemas.verdict import Culprit, Evidence, Scene, Verdict, Victims

_MOST_EVIDENCE = 6
_MOST_NOTES = 6
_MOST_CULPRITS = 256


class Judge:
    def __init__(
        self, catalog: Catalog, settings: DetectSettings, cluster: str, replay: str | None
    ) -> None:
        self._catalog, self._settings = catalog, settings
        self._cluster, self._replay = cluster, replay

    def live_machine(self, machines: Machines) -> list[Verdict]:
        faults = find_faults(self._catalog, machines)
        return [self._fault_verdict([found], ()) for found in worth_a_verdict(faults, (), ())]

    def live_job(self, job: Job, machines: Machines, episode: int) -> list[Verdict]:
        ruling = self._rule(job, machines, find_faults(self._catalog, machines))
        return [self._job_verdict(job, machines, ruling, episode)] if ruling else []

    def silence(self, seen: Finding, incident: Sequence[object]) -> Verdict:
        [verdict] = self.live_machine(Machines([seen]))
        # No record of the machine's own is behind it.
        verdict.id, verdict.trusted = self.id_of(incident), False
        return verdict

    def id_of(self, incident: Sequence[object]) -> str:
        return self._id(*incident)

    def saved_files(
        self, findings: Sequence[Finding], snapshots: Sequence[RankSnapshot]
    ) -> list[Verdict]:
        """Root cause first."""
        machines = Machines([found for found in findings if _is_of_machine(found)])
        faults = find_faults(self._catalog, machines)
        jobs = jobs_in([found for found in findings if not _is_of_machine(found)], snapshots)
        rulings = [(job, ruling) for job in jobs if (ruling := self._rule(job, machines, faults))]
        rulings.sort(key=lambda ruled: -ruled[1].pattern.depth)
        verdicts = [self._job_verdict(job, machines, ruling, 0) for job, ruling in rulings]
        causes = [ruling.fault for _, ruling in rulings if ruling.fault]
        standing = _together(worth_a_verdict(faults, jobs, causes), causes)
        verdicts += [self._fault_verdict(alike, jobs) for alike in standing]
        return sorted(
            verdicts, key=lambda v: (SEVERITIES.index(v.severity), v.pattern == "unknown")
        )

    def _rule(self, job: Job, machines: Machines, faults: list[MachineFault]) -> Ruling | None:
        # Kernel lines in a job's own output can explain that job, but convict no machine.
        printed = find_faults(self._catalog, Machines(job.findings))
        return arbitrate(self._catalog, job, machines, [*faults, *printed])

    def _id(self, *parts: object) -> str:
        key = repr((self._cluster, self._replay or "", *parts))
        return hashlib.blake2b(key.encode(errors="replace"), digest_size=8).hexdigest()

    def _fault_id(self, found: MachineFault) -> str:
        boot_id = found.fault.findings[0].boot_id
        return self._id("device", *found.device_key, boot_id, boot_id is None and found.rebooted)

    def _scheduler(self, jobs: Sequence[Job]) -> str:
        if self._settings.scheduler != "auto":
            return self._settings.scheduler
        in_pods = any(found.pod for job in jobs for found in job.findings)
        return "kubernetes" if in_pods else "slurm"

    def _fault_verdict(self, alike: Sequence[MachineFault], jobs: Sequence[Job]) -> Verdict:
        pattern, fault = alike[0].pattern, alike[0].fault
        lines = [*(found.fault.findings[0] for found in alike), *fault.findings[1:]]
        evidence = [cite(seen) for seen in lines[:_MOST_EVIDENCE]]
        devices = [found.fault.device for found in alike if found.fault.device != Culprit()]
        summary = fault.summary
        if len(alike) > 1:
            summary += f", with the same fault on {counted(len(alike) - 1, 'other device')}"
        setting = Setting(self._scheduler(jobs))
        return Verdict(
            id=self._fault_id(alike[0]),
            pattern=pattern.id,
            severity=fault.severity or pattern.severity,
            confidence="high" if fault.proof == Proof.ITSELF else "medium",
            cluster=self._cluster,
            started_at=min((cited.time for cited in evidence if cited.time), default=None),
            replayed=bool(self._replay),
            replay=self._replay or None,
            trusted=True,
            summary=sentence(summary),
            culprits=devices[:_MOST_CULPRITS],
            action=action_for(fault.remedy or pattern.remedy, pattern.id, devices, setting, True),
            evidence=evidence,
            scene=Scene(timeline=timeline_of_fault(evidence, lines)),
        )

    def _job_verdict(self, job: Job, machines: Machines, ruling: Ruling, episode: int) -> Verdict:
        pattern, hypothesis = ruling.pattern, ruling.hypothesis
        culprits = hypothesis.culprits[:_MOST_CULPRITS]
        fault = ruling.fault if ruling.fault and ruling.fault.fault.findings[0].trusted else None
        victims = _victims(job, ruling)
        summary = hypothesis.summary
        if victims and pattern.depth > Depth.HANG and not hypothesis.waiters:
            timed_out = any(found.kind == "collective_timeout" for found in job.symptoms)
            fate = "timed out" if timed_out else "lost contact" if job.symptoms else "waited"
            summary += f"; {counted(len(victims), 'rank')} then {fate}"
        evidence = _distinct(hypothesis.evidence)[:_MOST_EVIDENCE]
        remedy = hypothesis.remedy or pattern.remedy
        nodes = {culprit.node for culprit in culprits}
        pod = only(found.pod for found in job.findings if not nodes or found.node in nodes)
        setting = Setting(self._scheduler([job]), job.name, pod)
        scene = scene_of(job, ruling, evidence, victims)
        # Counters also show those who were killed before they could log a timeout.
        victims = victims.union(*(parse_ranks(link.ranks) for link in scene.waits if link.hop))
        owners = [found.details.get("owner") for found in job.of("job_state", "rank_place")]
        return Verdict(
            id=self._id("job", job.name, job.attempt or 0, episode),
            pattern=pattern.id,
            severity=hypothesis.severity or pattern.severity,
            confidence=hypothesis.confidence,
            cluster=self._cluster,
            job=job.name,
            attempt=job.attempt or 0,
            owner=only(str(owner) for owner in owners if owner),
            started_at=min((cited.time for cited in evidence if cited.time), default=None),
            caused_by=self._fault_id(fault) if fault else None,
            replayed=bool(self._replay),
            replay=self._replay or None,
            trusted=fault is not None,
            summary=sentence(summary),
            culprits=culprits,
            victims=Victims(len(victims), format_ranks(sorted(victims))),
            action=action_for(remedy, pattern.id, culprits, setting, bool(fault)),
            evidence=evidence,
            ruled_out=[sentence(note) for note in _launcher_blame(job, victims) + ruling.ruled_out][
                :_MOST_NOTES
            ],
            missing=(hypothesis.missing + _gaps(job, culprits))[:_MOST_NOTES],
            scene=scene,
        )


def _is_of_machine(found: Finding) -> bool:
    return found.trusted and found.job is None


def _together(
    faults: Sequence[MachineFault], causes: Sequence[MachineFault]
) -> list[list[MachineFault]]:
    """Devices with one fault and one remedy share a verdict, unless a job's points to it."""
    groups: dict[object, list[MachineFault]] = {}
    for index, found in enumerate(faults):
        alike = (found.pattern.id, found.fault.severity, found.fault.remedy)
        groups.setdefault(index if found in causes else alike, []).append(found)
    return list(groups.values())


def _victims(job: Job, ruling: Ruling) -> set[int]:
    """With no culprit named, any waiting rank may yet be the one."""
    if not ruling.hypothesis.culprits:
        return set()
    waiters = job.logged_waiters | job.graph.waiters | ruling.hypothesis.waiters
    return waiters - {culprit.rank for culprit in ruling.hypothesis.culprits}


def _gaps(job: Job, culprits: Sequence[Culprit]) -> list[str]:
    silent = sorted(set(job.silent_nodes) - {c.node for c in culprits if c.rank is None})
    floods = [
        f"Some findings from {found.variant}, which sent too many" for found in job.of("flood")
    ]
    return floods + [f"No word from {node} since it stopped reporting" for node in silent]


def _launcher_blame(job: Job, victims: set[int]) -> list[str]:
    """Launchers call the first rank to exit the root cause, and people believe them."""
    exits = [found for found in job.causes("rank_exit") if found.line]
    if not exits or exits[0].rank not in victims:
        return []
    return [f"Rank {exits[0].rank}, which the launcher reports first: it was waiting for another"]


def _distinct(evidence: Sequence[Evidence]) -> list[Evidence]:
    return list({(cited.source, cited.line, cited.text): cited for cited in evidence}.values())
