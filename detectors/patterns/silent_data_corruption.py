from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import Fault, Harm
from gpusleuth.detectors.hardware.machines import Machines, machine_of
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.metrics.corruption import Suspicion, nan_follows_node, odd_replica
from gpusleuth.detectors.metrics.onset import standing
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, name_culprits, name_gpu
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.verdict import Culprit

_DRAIN = (
    "Drain the node and have the GPU tested and replaced. Resume from a checkpoint from before"
    " the first wrong result."
)
_ON_REPEATS = Remedy("drain_node", _DRAIN, drain=True, on_job_evidence=True)
_UNSURE = Remedy(
    "inspect_node",
    "One wrong result does not convict a GPU. Run a diagnostic on it, and repeat the steps from"
    " the last good checkpoint with the ranks placed differently.",
    command="ssh {node} dcgmi diag -r 3",
    kubernetes_command="kubectl describe node {node}",
)


def find_faults(machines: Machines) -> Iterator[Fault]:
    faults: dict[tuple[object, ...], Fault] = {}
    for found in machines.of("wrong_result"):
        gpu = machines.gpu_of(found)
        summary = f"{name_gpu(gpu)} gave wrong results in a diagnostic"
        key = (machine_of(found), gpu.pci, gpu.gpu_index)
        faults.setdefault(key, Fault(summary, gpu, [])).findings.append(found)
    yield from faults.values()


def _troubles(job: Job) -> list[Finding]:
    return [*job.causes("nan_error"), *standing(job, "loss_nan"), *standing(job, "loss_spike")]


def _failed_diagnostic(job: Job, machines: Machines) -> Suspicion | None:
    """A diagnostic is run after the trouble, so its time says nothing."""
    troubles = _troubles(job)
    for fault in find_faults(machines) if troubles else ():
        if not job.roster.excludes(fault.device.node, fault.device.pci):
            culprit = job.roster.seat_on_gpu(fault.device) or fault.device
            evidence = [cite(fault.findings[0]), cite(troubles[0])]
            summary = f"the training went wrong, and {fault.summary}"
            return Suspicion(summary, culprit, evidence, "high", bool(culprit.node))
    return None


def _rerun_differed(job: Job) -> Suspicion | None:
    for found in sorted(job.of("rerun_differed"), key=lambda f: f.variant)[:1]:
        culprit = job.culprit_of(found) or Culprit()
        again = found.variant == "persistent" or found.count > 1
        summary = f"a rerun showed that {name_culprits([culprit])} had computed a wrong result"
        return Suspicion(summary, culprit, [cite(found)], "high" if again else "medium", again)
    return None


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    suspicion = (
        _failed_diagnostic(job, machines)
        or odd_replica(job)
        or _rerun_differed(job)
        or (nan_follows_node(job) if job.failures or _troubles(job) else None)
    )
    if not suspicion:
        return None
    doubtful = suspicion.confidence == "low"
    return Hypothesis(
        suspicion.summary,
        [suspicion.culprit] if suspicion.culprit != Culprit() else [],
        suspicion.evidence,
        suspicion.confidence,
        [] if suspicion.confidence == "high" else ["A diagnostic of that GPU: dcgmi diag -r 3"],
        explains_failure=bool(job.failures),
        overrules=True,
        remedy=_ON_REPEATS if suspicion.repeats and suspicion.culprit.node else _UNSURE,
        severity="warning" if doubtful else None,
    )


PATTERN = Pattern(
    id="silent_data_corruption",
    title="A GPU computes wrong results and reports no error",
    severity="critical",
    # Above the hardware's own reports, which name the fault more exactly.
    depth=Depth.HARDWARE - 1,
    likeness=Likeness(Harm.WORK),
    remedy=Remedy("drain_node", _DRAIN, drain=True),
    runbook="""\
1. Keep the job off the node, and resume from a checkpoint from before the first wrong result.
2. Run `dcgmi diag -r 3` on the node. A pass does not clear it: such faults come and go.
3. Repeat the same steps with the ranks placed differently. What follows the GPU is hardware;
   what follows the rank or the step is the data or the program.
4. Send the GPU's serial number and both runs' results to the vendor.""",
    signatures=(
        Signature(
            "rerun_differed",
            ("Possible transient error", "Possible persistent error"),
            r"(?:Rank #?(?P<rank>\d+), node (?P<node>[\w.-]+), device \d+.*)"
            r"Possible (?P<variant>transient|persistent) error",
        ),
    ),
    explain=explain,
    find_faults=find_faults,
)
