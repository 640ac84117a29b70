from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Confidence


def _figure(found: Finding, name: str) -> float:
    return float(found.details[name] or 0)


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    pressed = [found for found in job.of("kv_cache") if found.role == Role.CLUE]
    if not pressed:
        return None
    pressed.sort(key=lambda found: -_figure(found, "waiting"))
    worst = pressed[0]
    waiting, preempted = (round(_figure(worst, name)) for name in ("waiting", "preempted"))
    effects = [f"{counted(waiting, 'request')} waiting"] if waiting else []
    effects += [counted(preempted, "preemption")] if preempted else []
    summary = f"the KV cache on {worst.node} stays {_figure(worst, 'usage'):.0%} full"
    if effects:
        summary += f", with {' and '.join(effects)}"
    if len(pressed) > 1:
        summary += f"; so does that of {counted(len(pressed) - 1, 'other engine')}"
    # Without a preemption, the queue could also be that of a limit on the batch's size.
    confidence: Confidence = "high" if preempted else "medium"
    evidence = [cite(found) for found in pressed[:3]]
    return Hypothesis(summary, [], evidence, confidence, explains_failure=False)


PATTERN = Pattern(
    id="kv_cache_pressure",
    title="An inference server's requests wait for room in the KV cache",
    severity="warning",
    # Whatever slows a server also fills its cache, so any cause of slowness lies deeper.
    depth=Depth.SLOW - 1,
    remedy=Remedy(
        "fix_job",
        "Give the cache more memory, admit fewer or shorter requests at once, or add a replica."
        " The GPU is sound, so drain nothing.",
    ),
    runbook="""\
1. See whether requests became more or longer: `SELECT * FROM metrics` has the server's counters.
2. Raise the cache's share of GPU memory: `--gpu-memory-utilization` in vLLM,
   `--mem-fraction-static` in SGLang, `kv_cache_free_gpu_mem_fraction` in TensorRT-LLM.
3. A preempted request is computed again. Lower `--max-num-seqs` (vLLM) or
   `--max-running-requests` (SGLang) until preemptions stop.
4. If requests still wait, keep the cache in FP8, use more GPUs, or add a replica.""",
    explain=explain,
)
