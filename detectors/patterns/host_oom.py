import re

from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.blame import (
    authors,
    errors_of,
    is_in_run,
    is_most_nodes,
    kills,
    others_than,
)
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import only, whole_number
from gpusleuth.detectors.jobs.stops import is_oom_kill
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.stamps import gap
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted, shortened
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Confidence, Culprit

_ECHO = re.compile(r"DataLoader|SIGKILL|SIGABRT|BrokenProcessPool|EOFError|Connection|_queue")
_JOB_PROGRAM = re.compile(r"python|pt_|ray::|torchrun|(?i:vllm|sglang)|deepspeed")
_SLURM_CGROUP = re.compile(r"/job_(\d+)")
_LONGEST_TIMEOUT_MS = 3_600_000


def _sudden_deaths(job: Job) -> list[Finding]:
    exits = [kill.exit for kill in kills(job) if kill.signal == "SIGKILL"]
    return exits + job.causes("worker_died")


def _is_ours(job: Job, kill: Finding, hints: list[Finding]) -> bool:
    """Whether the kernel's victim was one of the job's processes."""
    if not job.failures:
        # The launcher may have died with it, so that the log only stops.
        is_rank = kill.pid and job.roster.rank_of_process(kill.node, kill.pid) is not None
        return bool(is_rank) and is_in_run(job, kill)
    cgroup = _SLURM_CGROUP.search(str(kill.details.get("cgroup", "")))
    if cgroup and job.name and job.name.isdigit():
        return cgroup[1] == job.name and not job.progressed_after(kill.last)
    if not is_in_run(job, kill):
        return False
    here = [hint for hint in hints if not (hint.node and kill.node) or hint.node == kill.node]
    if kill.pid and (
        job.roster.rank_of_process(kill.node, kill.pid) is not None
        or any(kill.pid in (hint.pid, whole_number(hint, "worker")) for hint in here)
    ):
        return True
    # A container has pids of its own, and a loader's workers print none.
    if not _JOB_PROGRAM.match(str(kill.details.get("program"))):
        return False
    is_timed = any(gap(kill.last, mark.last) for mark in job.of("progress"))
    return bool(here) or (is_timed and not others_than(job, "host_oom", _ECHO))


def _victims(job: Job) -> list[Finding]:
    """The job's own processes that probes saw killed, unless the job went on without them."""
    motions = job.of("motion")
    if not job.failures and motions and not any(found.details["is_still"] for found in motions):
        return []
    failed_ms = min((found.seen_ms for found in job.failures), default=0)
    return [
        found
        for found in job.of("oom_victim")
        if is_in_run(job, found) and failed_ms - found.seen_ms < _LONGEST_TIMEOUT_MS
    ]


def _culprits(job: Job, nodes: list[str], dead: list[Culprit]) -> list[Culprit]:
    """Memory is a node's, so a rank is named only where it alone was killed."""
    if not nodes:
        return dead if len(dead) == 1 else []
    alone = {node: only(seat for seat in dead if seat.node == node) for node in nodes}
    return [alone[node] or Culprit(node) for node in nodes]


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    if job.stop and not job.silence_before_stop_s:
        return None
    victims = _victims(job)
    if not job.failures and (job.completed or not (job.quiet or victims)):
        return None
    reports = [found for found in job.failures if is_oom_kill(found)]
    errors, deaths = errors_of(job, "host_oom", _ECHO), _sudden_deaths(job)
    hints = [*reports, *errors, *deaths]
    seen = (*machines.of("oom_kill"), *job.of("oom_kill"))
    killed = [kill for kill in seen if _is_ours(job, kill, hints)]
    logged, killed = killed, killed + victims
    if not (killed or reports or errors):
        return None
    ranks = [job.roster.rank_of_process(kill.node, kill.pid) for kill in killed if kill.pid]
    dead = [job.roster.seat(rank) for rank in ranks if rank is not None]
    dead = dead or [job.roster.seat(found.rank) for found in deaths if found.rank is not None]
    dead = dead or (authors(job, errors) if errors else [])
    # Ray names the node on the line after its error.
    told = [found for found in job.causes("host_oom") if "the node (IP" in found.text]
    witnesses = (killed, reports, told, dead, errors, deaths)
    placed = ({found.node for found in each if found.node} for each in witnesses)
    nodes = sorted(next(filter(None, placed), ()))
    culprits = _culprits(job, nodes, list(dict.fromkeys(dead)))
    where = shortened(" and ".join(nodes)) or "a node"
    if is_most_nodes(job, len(nodes)):
        where, culprits = counted(len(nodes), "node"), []
    summary = f"host memory ran out on {where}"
    if logged:
        limit = "the job's own limit" if "limited" in logged[0].details else "the whole machine"
        summary += f" ({limit})"
    if len(culprits) == 1 and culprits[0].rank is not None and not errors:
        summary += f", and rank {culprits[0].rank} was killed"
    elif victims and not errors:
        summary += f", and {victims[0].details['program']} (pid {victims[0].pid}) was killed"
    proven = bool(killed or reports)
    is_guess = not proven and all("worker" in found.details for found in errors)
    confidence: Confidence = "medium" if is_guess or not (hints or victims) else "high"
    missing = [f"The kernel log of {where}, to show that it was the OOM killer"] * is_guess
    evidence = [cite(found) for each in (killed, reports, errors, deaths) for found in each[:1]]
    return Hypothesis(summary, culprits, evidence, confidence, missing, overrules=proven)


PATTERN = Pattern(
    id="host_oom",
    title="A node or a container ran out of host memory",
    severity="critical",
    depth=Depth.RESOURCE,
    remedy=Remedy(
        "fix_job",
        "Ask for more host memory, or use fewer data loader workers, less prefetching or less"
        " offloading. The node is sound, so drain nothing.",
        command="sacct -j {job} --format=JobID,State,ReqMem,MaxRSS,MaxRSSNode",
        kubernetes_command="kubectl describe pod {pod}",
    ),
    runbook="""\
1. Compare the peak with the limit: `sacct` shows MaxRSS and ReqMem; a pod has `limits.memory`.
2. The process that was killed is the largest, and need not be the one that grew.
3. At start-up or at a save, every rank may hold a whole copy of the model. Load and save in shards.
4. If use grows with time, look at the loader: each worker ends up copying lists of Python objects.
5. Files in `/dev/shm` and Ray's object store count against the limit too.""",
    signatures=(
        Signature(
            "oom_killed",
            (
                *(
                    "oom_kill event",
                    "oom-kill event",
                    "xceeded job memory",
                    "exceeded memory limit",
                ),
                *("Exceeded step memory", "PBS: job killed", "TERM_MEMLIMIT"),
            ),
            r"Detected \d+ oom.kill event|Exceeded (?:job|step) memory limit(?! at some point)"
            r"|(?:Job|Step\S*) \S* ?exceeded memory limit \(|PBS: job killed: v?mem"
            r"|TERM_MEMLIMIT: job killed",
            Role.FATAL,
        ),
        Signature(
            "host_oom",
            (
                *("running low on memory", "Memory on the node (IP", "due to memory pressure"),
                "of the memory on node",
            ),
            r"Memory on the node \(IP: (?P<node>[\w.-]+)"
            r"|killed due to memory pressure \(OOM\)(?:.{0,200}IP: (?P<node__2>[\w.-]+))?"
            r"|More than \d+% of the memory on node (?P<node__3>[\w.-]+) is used"
            r"|killed due to the node running low on memory",
        ),
        Signature(
            "host_oom",
            ("by signal: Killed",),
            r"DataLoader worker \(pid (?P<worker>\d+)\) is killed by signal: Killed",
        ),
        Signature(
            "host_oom",
            ("DefaultCPUAllocator", "[Errno 12]", "MemoryError", "std::bad_alloc"),
            r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|\[Errno 12\] Cannot alloc"
            r"|(?:^|[\s.:])(?:_Array|Arrow)?MemoryError(?::|$)"
            r"|(?:what\(\): +|Error: )std::bad_alloc",
        ),
        Signature(
            "oom_cgroup",
            ("oom-kill:constraint", " killed as a result of limit"),
            r"oom-kill:constraint=.{0,2000}?task_memcg=(?P<cgroup>[^,]*)"
            r"|Task in (?P<cgroup__2>\S+) killed as a result of limit",
            printed_by="kernel",
            remember=True,
        ),
        Signature(
            "oom_kill",
            ("ut of memory: Kill", "(oom_kill_allocating_task): Kill"),
            r"(?:(?P<limited>Memory cgroup) o|O)ut of memory(?: \(\w+\))?: Kill(?:ed)? process"
            r" (?P<pid>\d+) \((?P<program>.{0,16}?)\)",
            printed_by="kernel",
            recall=("cgroup",),
        ),
    ),
    explain=explain,
)
