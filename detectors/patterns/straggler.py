import re

from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pace.lags import cost_of, lags_in
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, name_culprits
from gpusleuth.schemas.verdict import Culprit

_NAMED = re.compile(r"StragglerId\(rank=(\d{1,7}), node='([\w-]+)")
_REPORTS_THAT_CONVINCE = 2
_STEPS_THAT_CONVINCE = 16


def _reported(job: Job) -> Hypothesis | None:
    for found in job.of("straggler_report"):
        culprits = [Culprit(node, int(rank)) for rank, node in _NAMED.findall(found.text)]
        if culprits and found.count >= _REPORTS_THAT_CONVINCE:
            summary = f"the job's straggler detector keeps naming {name_culprits(culprits)}"
            return Hypothesis(summary, culprits, [cite(found)], "medium", explains_failure=False)
    return None


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    if not (lags := lags_in(job)):
        return _reported(job)
    if not (found := next((each for each in lags if each.lag.cause == "rank"), None)):
        return None
    lag, evidence, where = found
    culprits = [job.roster.seat(rank) for rank in lag.ranks]
    verb = "is" if len(culprits) == 1 else "are"
    last = lag.rounds[-1]
    sure = len(lag.rounds) >= _STEPS_THAT_CONVINCE or bool(last.waits)
    return Hypothesis(
        f"{name_culprits(culprits)} {verb} busy for {cost_of(lag)}{where}",
        culprits,
        evidence,
        "high" if sure else "medium",
        [] if last.work else ["Tokens or samples for each rank, to rule out uneven work"],
        explains_failure=False,
    )


PATTERN = Pattern(
    id="straggler",
    title="One rank is slow, and the others wait for it",
    severity="warning",
    depth=Depth.SLOW,
    remedy=Remedy(
        "inspect_node",
        "Check that node's GPU clocks, temperature, other processes and data loading. If nothing"
        " shows, restart the job without the node and see whether the slowness stays behind.",
        command="ssh {node} nvidia-smi -q -d PERFORMANCE,CLOCK,TEMPERATURE,PIDS",
        kubernetes_command="kubectl describe node {node}",
    ),
    runbook="""\
1. Run `nvidia-smi -q -d PERFORMANCE,CLOCK,TEMPERATURE,PIDS` on the node, and compare the GPU
   with its neighbours. Diagnose again with that output, and a throttled GPU is named as such.
2. Look for another process on the GPU or on the rank's CPU cores, and for a narrow PCIe link.
3. Restart without the node. If the same rank is slow elsewhere, its data or code is the cause,
   such as logging that only rank 0 does. Dumps and traces don't show how much work a rank has.
4. If the slowness stays with the node, drain it and run `dcgmi diag -r 3`.""",
    signatures=(
        Signature(
            "straggler_report",
            ("STRAGGLER DETECTION WARNING",),
            r"STRAGGLER DETECTION WARNING: .*?StragglerId\(rank=(?P<variant>\d+)",
        ),
    ),
    explain=explain,
)
