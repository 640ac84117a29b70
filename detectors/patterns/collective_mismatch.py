import re
from collections import Counter, defaultdict

from gpusleuth.detectors.dumps.mismatch_wording import by_elimination, dumped_mismatch
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import whole_number
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted, name_culprits
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.notation import MAX_RANKS

_FINGERPRINT = re.compile(
    r"(?:SequenceNumber=(?P<seq>\d+)(?:, )?)?(?:OpType=)?(?P<operation>[A-Z_]+)"
    r"(?:, TensorShape=(?P<shape>\[[\d, ]*\]))?(?:, TensorDtypes=(?P<dtype>\w+))?"
)
_POINT_TO_POINT = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")
# The others may rightly differ in size from rank to rank.
_EQUAL_SIZED = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_GET_DETAIL = "Which rank differs: run with TORCH_DISTRIBUTED_DEBUG=DETAIL"


def _call(fingerprint: object) -> str | None:
    parts = _FINGERPRINT.match(str(fingerprint or ""))
    if not parts:
        return None
    words = (
        parts["operation"],
        parts["seq"] and f"#{parts['seq']}",
        parts["shape"],
        parts["dtype"],
    )
    return " ".join(filter(None, words))


def _fingerprints(reports: list[Finding]) -> dict[int, str]:
    """Each rank's call, by its own word or else by a peer's."""
    own: dict[int, str] = {}
    hearsay: dict[int, str] = {}
    # The message counts ranks within the group, which is the world only if the numbers agree.
    in_world = all(found.rank in (None, int(found.variant)) for found in reports)
    for found in reports:
        rank = int(found.variant) if in_world else found.rank
        if rank is None or not (call := _call(found.details["own"])):
            continue
        own[rank] = call
        peer = whole_number(found, "peer")
        if in_world and peer is not None and peer < MAX_RANKS and peer not in hearsay:
            # A rank reports the first peer that differs, so all before that one agree with it.
            hearsay |= dict.fromkeys(range(peer), call)
            hearsay[peer] = _call(found.details["theirs"]) or "another collective"
    return hearsay | own


def _from_calls(job: Job, calls: dict[int, str], lines: list[Finding]) -> Hypothesis:
    (usual, most), *rest = Counter(calls.values()).most_common()
    if not rest or most * 2 <= len(calls):
        named = " against ".join(call for call, _ in ((usual, most), *rest[:2]))
        summary = f"the ranks called different collectives ({named}), with no majority to go by"
        return Hypothesis(summary, [], [cite(f) for f in lines[:2]], "medium", overrules=True)
    odd = sorted(rank for rank, call in calls.items() if call != usual)
    culprits = [job.roster.seat(rank) for rank in odd]
    theirs = [found for found in lines if found.rank in odd][:2]
    others = [found for found in lines if found.rank not in odd][:1]
    summary = (
        f"{name_culprits(culprits)} called {calls[odd[0]]} where {counted(most, 'other rank')}"
        f" called {usual}"
    )
    return Hypothesis(summary, culprits, [cite(f) for f in theirs + others], overrules=True)


def _same_collective(job: Job) -> list[list[Finding]]:
    """Watchdog timeouts together by group and sequence number, where the group can be told."""
    groups = {
        found.rank: found.variant
        for found in job.causes("work_counters")
        if "dump signal" not in found.text
    }
    together = defaultdict(list)
    for found in job.symptoms:
        details = found.details
        if found.rank is None or "seq" not in details or details["operation"] in _POINT_TO_POINT:
            continue
        in_world = details.get("group_rank") == found.rank
        if group := groups.get(found.rank) or ("0" if in_world else None):
            together[group, details["seq"]].append(found)
    # Sibling groups may go by one number, and then their ranks repeat.
    return [
        timeouts
        for timeouts in together.values()
        if len({f.details.get("group_rank") for f in timeouts}) == len({f.rank for f in timeouts})
    ]


def _timed_out_call(found: Finding) -> str:
    details = found.details
    sized = details["operation"] in _EQUAL_SIZED and "elements" in details
    size = f" of {counted(whole_number(found, 'elements') or 0, 'element')}" if sized else ""
    return f"{details['operation']} #{details['seq']}{size}"


def _from_logs(job: Job) -> Hypothesis | None:
    reports = job.causes("collective_mismatch")
    detailed = [found for found in reports if found.variant]
    if calls := _fingerprints(detailed):
        return _from_calls(job, calls, detailed)
    for timeouts in sorted(_same_collective(job), key=len, reverse=True):
        calls = {found.rank: _timed_out_call(found) for found in timeouts if found.rank is not None}
        if len(set(calls.values())) > 1:
            return _from_calls(job, calls, timeouts)
    if not reports:
        return None
    if deduced := by_elimination(job, reports):
        return deduced
    # These checks trip on whichever rank receives the odd data.
    summary = "the ranks disagree on what a collective holds; the rank that noticed may be innocent"
    return Hypothesis(summary, [], [cite(reports[0])], "medium", [_GET_DETAIL], overrules=True)


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    dumped, logged = dumped_mismatch(job), _from_logs(job)
    if dumped and logged and (dumped.culprits or not logged.culprits):
        dumped.evidence += logged.evidence[:1]
        return dumped
    return logged or dumped


PATTERN = Pattern(
    id="collective_mismatch",
    title="Ranks called different collectives, or one with different sizes",
    severity="critical",
    # Below a crash: a rank that raised may reach a barrier on its way out.
    depth=Depth.HANG + 6,
    remedy=Remedy(
        "fix_job",
        "Find the branch that only some ranks take, or the tensor whose shape depends on the data."
        " A restart will meet it again. The hardware is not at fault.",
        command="export TORCH_DISTRIBUTED_DEBUG=DETAIL",
    ),
    runbook="""\
1. Compare the odd rank's traceback with another's: they part where the code branched.
2. Look for a collective under `if rank == 0`, in logging, in evaluation or in a save.
3. Look for batches that skip part of the model, and for ranks with different numbers of batches.
4. A one-element ALLREDUCE is usually a barrier: that rank had left the loop.
5. `TORCH_DISTRIBUTED_DEBUG=DETAIL` checks every collective, at some cost in speed.""",
    signatures=(
        Signature(
            "collective_mismatch",
            ("Detected mismatch between",),
            r"Detected mismatch between collectives on ranks\.(?: Rank (?P<variant>\d{1,7}) is"
            r" running (?:inconsistent )?collective: ?(?:CollectiveFingerPrint\()?"
            r"(?P<own>.{0,200}?)"
            r"(?=, TensorDeviceTypes|\)|, but|$)"
            r"(?:.{0,3000}?, but Rank (?P<peer>\d{1,7}) is running"
            r" collective: ?(?:CollectiveFingerPrint\()?(?P<theirs>.{0,200}))?)?",
        ),
        Signature(
            "collective_mismatch",
            ("op.preamble.length",),
            r"op\.preamble\.length <= op\.nbytes",
            Role.FATAL,
        ),
        Signature(
            "collective_mismatch",
            (
                *("Mismatched collective", "collective mismatch error", "Message truncated"),
                *("DDP expects same model", "appears not to match"),
            ),
            r"Mismatched collective detected|NET/\w+ ?: .{0,200}collective mismatch error"
            r"|Message truncated : received \d+ bytes instead of"
            # With no parameters at all, it is the exchange of the counts that failed.
            r"|DDP expects same model across all ranks.{0,80} has inconsistent [1-9]\d* params"
            r"|appears not to match (?:sizes|strides) of the same param",
        ),
    ),
    explain=explain,
)
