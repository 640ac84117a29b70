import re

from msgspec.structs import replace

from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.blame import Kill, accused, authors, kills, own_errors
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, shortened
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Confidence, Culprit

_DEVICE_ERROR = re.compile(r"(?:CUDA|HIP|Cuda) (?:error|failure)|CU(?:BLAS|DNN)_STATUS_")
_WRAPPER = re.compile(r"Caught \w+ in (?:DataLoader worker|pin memory|replica)")
_CHECK_DEVICE = Remedy(
    "inspect_node",
    "A failing GPU and a bug in a kernel can both raise this error. Diagnose again with the node's"
    " kernel log before the job goes back there.",
)


def _first_errors(job: Job) -> list[Finding]:
    """The surest of the ranks' own errors, without the different ones that came later."""
    errors = own_errors(job)
    errors = (
        [found for found in errors if found.role == Role.FATAL]
        or [found for found in errors if not found.details.get("logged")]
        or errors
    )
    first_type: dict[str, object] = {}
    for found in errors:
        first_type.setdefault(found.source, found.details.get("exception"))
    alike = [f for f in errors if f.details.get("exception") == first_type[f.source]]
    return sorted(alike, key=lambda found: bool(_WRAPPER.search(found.text)))


def _deaths(job: Job, machines: Machines, errors: list[Finding]) -> list[Kill]:
    """Deaths by a signal. What gives a rank in the kernel's log comes first."""
    deaths = []
    for found in machines.of("segfault") if job.failures and not job.stop else ():
        rank = job.roster.rank_of_process(found.node, found.pid or 0)
        if rank not in (None, *job.logged_waiters) and not job.progressed_after(found.last):
            library = f" in {found.details['library']}" if "library" in found.details else ""
            deaths.append(Kill(f"SIGSEGV{library}", replace(found, rank=rank)))
    deaths += kills(job)
    # An abort says less than an error, and a launcher may kill the rest once one has raised.
    if errors:
        return [
            death
            for death in deaths
            if death.signal != "SIGABRT"
            and not (death.signal == "SIGKILL" and _follows(death, errors))
        ]
    if not deaths and not job.symptoms:
        return [Kill("an unknown cause", found) for found in job.causes("worker_died")[:1]]
    return deaths


def _follows(death: Kill, errors: list[Finding]) -> bool:
    return any(
        error.role == Role.FATAL
        and error.source == death.exit.source
        and error.position < death.exit.position
        for error in errors
    )


def _culprits(job: Job, deaths: list[Kill], errors: list[Finding]) -> list[Culprit]:
    # A launcher's own exit says nothing of who died under it.
    exits = [death.exit for death in deaths if death.exit.kind != "launcher_exit"]
    ranked = [found for found in (*exits, *errors) if found.rank is not None]
    if ranked:
        return authors(job, ranked)
    placed = (job.culprit_of(death.exit) for death in deaths)
    return (errors and authors(job, errors)) or list(dict.fromkeys(filter(None, placed)))


def _describe(error: Finding) -> str:
    if "exception" not in error.details:
        return f"crashed: {shortened(error.variant or error.text)}"
    raised = ": ".join(filter(None, (str(error.details[k]) for k in ("exception", "message"))))
    place = error.details.get("place")
    return f"raised {shortened(raised)}" + (f", in {place}" if place else "")


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    errors = _first_errors(job)
    deaths = _deaths(job, machines, errors)
    if not errors and not deaths:
        return None
    who, culprits = accused(job, _culprits(job, deaths, errors), errors)
    lines = (*(death.exit for death in deaths[:1]), *errors[:2])
    seen = any(found.rank is not None for found in lines)
    # A rank that only went missing is known from its peers' lines.
    inferred = any(found.kind == "peer_lost" for found in lines)
    confidence: Confidence = "high" if seen and not inferred else "medium"
    what = f"died of {deaths[0].signal}" if deaths else _describe(errors[0])
    missing, remedy = [], None
    if deaths and (deaths[0].signal == "SIGKILL" or deaths[0].exit.kind == "worker_died"):
        missing.append("Who killed it: the node's kernel log shows it if it was the OOM killer")
    if deaths and deaths[0].signal == "SIGBUS":
        missing.append("How full /dev/shm was: that, or a mapped file that vanished, sends SIGBUS")
    if not deaths and _DEVICE_ERROR.search(errors[0].text):
        nodes = ", ".join(sorted({culprit.node for culprit in culprits if culprit.node}))
        missing.append(
            f"The kernel log of {nodes or 'its node'}, where an Xid would name the fault"
        )
        confidence, remedy = "medium", _CHECK_DEVICE
    evidence = [cite(found) for found in lines]
    return Hypothesis(f"{who} {what}", culprits, evidence, confidence, missing, remedy=remedy)


PATTERN = Pattern(
    id="rank_crash",
    title="A rank raised an exception or died of a signal",
    severity="critical",
    depth=Depth.CRASH,
    likeness=Likeness(goes_by_error=True),
    remedy=Remedy(
        "fix_job",
        "Start from this error: whatever the other ranks logged follows from it. Nothing points"
        " to the hardware, so drain nothing.",
    ),
    runbook="""\
1. Read the traceback above the cited line. Ignore the other ranks' timeouts and lost connections.
2. If it is in data loading, find the sample that this rank was reading.
3. For a signal with no traceback, run again with `PYTHONFAULTHANDLER=1` and core dumps on.
4. If the crash follows one node from job to job, diagnose again with that node's kernel log.""",
    signatures=(
        Signature(
            "native_crash",
            ("Fatal Python error",),
            r"Fatal Python error: (?P<variant>Segmentation fault|Bus error|Illegal instruction"
            r"|Floating.point exception)",
            Role.FATAL,
        ),
        Signature(
            "native_crash",
            ("terminated with exception: CUDA error", "terminated with exception: HIP error"),
            r"terminated with exception: (?P<variant>(?:CUDA|HIP) error: .{1,100})",
            Role.FATAL,
        ),
        # As UCX, Open MPI, Ray and the C library report it.
        Signature(
            "native_crash",
            (
                *("Caught signal ", "] Signal: ", " received at time=", "double free or corr"),
                *("(): invalid ", "(): corrupted ", "corrupted size vs", "stack smashing det"),
            ),
            r"(?P<variant>(?:Caught signal \d+ \(|\] Signal: )(?:Segmentation fault|Bus error)"
            r"|\*\*\* SIG(?:SEGV|BUS|ILL|FPE)(?= received)|double free or corruption"
            r"|(?:free|malloc|realloc|munmap_chunk)\(\): (?:invalid|corrupted) \w+"
            r"|corrupted size vs|stack smashing detected)",
            Role.FATAL,
        ),
        Signature(
            "segfault",
            (": segfault at ", "] general protection"),
            r"(?:traps: )?.{1,16}\[(?P<pid>\d+)\]"
            r"(?:: segfault at \w+| general protection(?: fault)?)"
            r" ip[ :]\w+ sp[ :]\w+ error[ :]\w+(?: in (?P<library>[^\[ ]+))?",
            printed_by="kernel",
        ),
    ),
    explain=explain,
)
