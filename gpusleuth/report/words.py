"""The sentences that the terminal, Markdown and the page share. They are not yet escaped."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpusleuth.detectors.verdicts.wording import counted
from gpusleuth.schemas.verdict import Culprit, Evidence, Moment, Verdict, Wait

if TYPE_CHECKING:  # every command that prints a verdict imports this
    from gpusleuth.investigate.explanation import Cost, Explanation
    from gpusleuth.sql.history import Record

_MOST_CULPRITS = 8
_LONGEST_RANKS, _LONGEST_NAMED = 70, 22
_MOST_REMEMBERED = 5
_MOST_RELATED = 8
_LEAST_GPU_HOURS = 0.01


def name_culprit(culprit: Culprit) -> str:
    parts = [
        culprit.rank is not None and f"rank {culprit.rank}",
        culprit.node and f"node {culprit.node}",
        culprit.gpu_index is not None and f"GPU {culprit.gpu_index}",
        culprit.pci and f"PCI {culprit.pci}",
    ]
    return ", ".join(part for part in parts if part) or str(culprit.gpu_uuid)


def culprits(verdict: Verdict) -> list[str]:
    names = [name_culprit(culprit) for culprit in verdict.culprits[:_MOST_CULPRITS]]
    more = len(verdict.culprits) - len(names)
    return [*names, f"and {more} more"] if more else names


def short_ranks(ranks: str, most: int = _LONGEST_RANKS) -> str:
    return ranks if len(ranks) < most else ranks[:most].rpartition(",")[0] + ",..."


def count_ranks(ranks: str) -> int:
    runs = (run.partition("-") for run in ranks.split(",") if run)
    return sum(int(high or low) - int(low) + 1 for low, _, high in runs)


def name_ranks(ranks: str) -> str:
    count = count_ranks(ranks)
    if len(ranks) > _LONGEST_NAMED:
        return f"{counted(count, 'rank')} ({short_ranks(ranks, _LONGEST_NAMED - 6)})"
    return f"rank{'s' * (count != 1)} {ranks}"


def victims(verdict: Verdict) -> list[str]:
    count, ranks = verdict.victims.count, short_ranks(verdict.victims.ranks)
    return [f"{counted(count, 'rank')}, not to blame: {ranks}"] if count else []


def particulars(verdict: Verdict) -> list[str]:
    notes = [
        verdict.job and f"job {verdict.job}",
        verdict.attempt and f"attempt {verdict.attempt}",
        f"{verdict.confidence} confidence",
        verdict.status != "open" and verdict.status,
        verdict.replayed and "replayed",
        verdict.started_at and f"{verdict.started_at:%Y-%m-%d %H:%M:%S} UTC",
        (verdict.updated_at or verdict.replayed) and f"id {verdict.id}",
    ]
    return [str(note) for note in notes if note]


def place(evidence: Evidence) -> str:
    where = evidence.source + (f":{evidence.line}" if evidence.line else "")
    return f"{where} ({evidence.node})" if evidence.node and evidence.node not in where else where


def place_of(moment: Moment) -> str:
    """Without what its title already says."""
    evidence = moment.evidence
    where = place(replace(evidence, node=None) if str(evidence.node) in moment.title else evidence)
    if moment.title == evidence.source:
        return f"line {evidence.line}" if evidence.line else ""
    return where


def span(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86_400:.1f} days"


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{round(number, 2):.3g}"


def clock(moment: Moment) -> str:
    """UTC where it is certain, else as printed."""
    if time := moment.evidence.time:
        return f"{time:%H:%M:%S}Z"
    return (moment.clock or "").partition("T")[2][:8]


def offset(moment: Moment) -> str:
    after_s = round(moment.after_s or 0, 1)
    return f"{'+' if after_s > 0 else '-'}{span(abs(after_s))}" if after_s else ""


def wait(link: Wait) -> str:
    verb = "waits" if count_ranks(link.ranks) == 1 else "wait"
    whom = f" for {name_ranks(link.awaited)}" if link.awaited else ""
    return f"{name_ranks(link.ranks)} {verb}{whom}" + (link.operation and f" in {link.operation}")


def _cost(cost: "Cost") -> str:
    parts = []
    if cost.affected_s and cost.lost_share:
        how = "idle" if cost.lost_share == 1 else f"{cost.lost_share:.0%} slower"
        parts.append(f"{how} for {span(cost.affected_s)}")
    if cost.unsaved_s:
        parts.append(f"{span(cost.unsaved_s)} of work since the last checkpoint")
    return f"{counted(cost.gpus, 'GPU')}, {', and '.join(parts) or 'stopped at once'}"


def gpu_hours(explanation: "Explanation") -> float | None:
    known = [cost.gpu_hours_lost for cost in explanation.costs if cost.gpu_hours_lost is not None]
    return sum(known) if sum(known) >= _LEAST_GPU_HOURS else None


def loss(explanation: "Explanation") -> list[str]:
    verdict, total = explanation.verdict, gpu_hours(explanation)
    if total is not None:
        known = [cost for cost in explanation.costs if cost.gpu_hours_lost is not None]
        how = _cost(known[0]) if len(known) == 1 else f"in {len(known)} jobs"
        return [f"At least {figure(total)} GPU-hours: {how}"]
    if verdict.scene.ranks and (share := verdict.scene.lost_share):
        until = "until it runs again" if share == 1 else "that it lasts"
        return [f"{figure(verdict.scene.ranks * share)} GPU-hours for each hour {until}"]
    return []


def name_device(record: "Record") -> str:
    names = [record.model, record.serial and f"serial {record.serial}", record.device]
    return ", ".join(dict.fromkeys(name for name in names if name))


def _others(count: int) -> str:
    return counted(count, "other incident") if count else "no other incident"


def _remembered(record: "Record") -> Iterator[str]:
    blames = {blame.id: blame for blame in record.blames}
    on_node = {blame.id for blame in record.blames if blame.node == record.node}
    on_device = {blame.id for blame in record.blames if (blame.device or "") == record.device}
    if record.device:
        yield f"This device ({name_device(record)}): {_others(len(on_device))}"
    yield f"Node {record.node}: {_others(len(on_node))}"
    for blame in list(blames.values())[:_MOST_REMEMBERED]:
        notes = [
            "this device" * (blame.id in on_device),
            f"on {blame.node}" * (blame.node != record.node),
            "replayed" * blame.replayed,
            f"marked {blame.mark}" * bool(blame.mark),
        ]
        yield ", ".join([f"{blame.day} {blame.pattern}", *filter(None, notes), f"id {blame.id}"])


def history(explanation: "Explanation") -> list[str]:
    lines = (line for record in explanation.history or () for line in _remembered(record))
    return list(dict.fromkeys(lines))


def related(explanation: "Explanation") -> list[str]:
    others = explanation.related
    lines = [
        f"{'The hardware' if each.attempt is None else f'Job {each.job}'}: {each.summary}"
        + f" (id {each.id})" * (explanation.history is not None)
        for each in others[:_MOST_RELATED]
    ]
    return lines + [f"and {len(others) - len(lines)} more"] * (len(others) > len(lines))


def feedback(explanation: "Explanation") -> list[str]:
    said = explanation.feedback
    return [f"{said.mark}, by {said.marked_by}" + (said.note and f": {said.note}")] if said else []


def findings(explanation: "Explanation") -> list[tuple[str, list[str]]]:
    """The sections that are plain lists, each with its label. Empty ones are left out."""
    verdict = explanation.verdict
    sections = [
        ("Ruled out", verdict.ruled_out),
        ("Missing", verdict.missing + explanation.blind_spots),
        ("Lost", loss(explanation)),
        ("Related", related(explanation)),
        ("History", history(explanation)),
        ("Marked", feedback(explanation)),
    ]
    return [(label, lines) for label, lines in sections if lines]


def runbook_steps(runbook: str) -> list[str]:
    """Each without its number, on one line."""
    steps: list[str] = []
    for line in runbook.splitlines():
        number, _, rest = line.partition(". ")
        if number.isdigit() or not steps:
            steps.append(rest if number.isdigit() else line)
        else:
            steps[-1] += f" {line.strip()}"
    return steps
