from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.metrics.timings import PIPELINE_SIZE
from gpusleuth.detectors.pace.lags import cost_of, lags_in
from gpusleuth.detectors.pace.rank_comparison import Lag
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import name_ranks


def _name_stages(lag: Lag) -> str:
    heavy = sorted({lag.stages[rank] for rank in lag.ranks})
    if len(heavy) > 1:
        return f"pipeline stages {', '.join(map(str, heavy))} ({name_ranks(lag.ranks)}) are"
    ends = {min(lag.stages.values()): "the first", max(lag.stages.values()): "the last"}
    which = ends.get(heavy[0], "a middle")
    return f"{which} pipeline stage (stage {heavy[0]}, {name_ranks(lag.ranks)}) is"


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    if not (found := next((each for each in lags_in(job) if each.lag.cause != "rank"), None)):
        return None
    lag, evidence, where = found
    if lag.cause == "stage":
        what = f"{_name_stages(lag)} the heaviest"
    elif lag.cause == "work":
        what = f"more tokens or samples go to {name_ranks(lag.ranks)}"
    else:
        what = "the slowest rank changes from step to step"
    guessed = lag.cause == "changing" and not lag.rounds[-1].work
    summary = f"{what}: {cost_of(lag)}{where}"
    return Hypothesis(
        summary, [], evidence, "medium" if guessed else "high", explains_failure=False
    )


PATTERN = Pattern(
    id="workload_imbalance",
    title="Ranks get unequal work, and wait for the one with most",
    severity="warning",
    depth=Depth.SLOW,
    remedy=Remedy(
        "fix_job",
        "No machine is at fault. Pack or bucket sequences so that ranks get equally many tokens,"
        " or move layers off the heaviest pipeline stage.",
    ),
    runbook="""\
1. If tokens differ between ranks, pack sequences to one length or batch by token count.
2. If one pipeline stage is the heaviest, give it fewer layers. The last also computes the loss.
   If the layers are already even and the stage has a node to itself, check that node's clocks.
3. With experts, check how evenly the router spreads tokens.
4. If the work is equal and the slow rank changes, make all ranks collect garbage at one step.""",
    signatures=(PIPELINE_SIZE,),
    explain=explain,
)
