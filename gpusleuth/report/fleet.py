"""The weekly review in the terminal."""

from gpusleuth.detectors.verdicts.wording import counted
from gpusleuth.investigate.review import Review
from gpusleuth.report import words
from gpusleuth.report.table import print_table

_ADVICE = {"reset_gpu": "reset", "drain_node": "drain", "replace_hardware": "replace"}


def _hours(hours: float | None) -> str:
    return "" if hours is None else words.span(hours * 3600)


def print_review(review: Review) -> None:
    total = review.total
    print(f"{review.since:%Y-%m-%d %H:%M} to {review.until:%Y-%m-%d %H:%M} UTC: ", end="")
    parts = [
        counted(total.incidents, "incident"),
        total.hours_between and f"one every {_hours(total.hours_between)}",
        total.gpu_hours_lost and f"at least {words.figure(total.gpu_hours_lost)} GPU-hours lost",
    ]
    print(", ".join(str(part) for part in parts if part), end="\n\n")
    rows = [
        {
            "pattern": each.pattern,
            "incidents": each.incidents,
            "jobs hit": each.jobs_hit,
            "one every": _hours(each.hours_between),
            "GPU-hours lost": ""
            if each.gpu_hours_lost is None
            else words.figure(each.gpu_hours_lost),
            "precision": ""
            if each.precision is None
            else f"{each.precision:.0%} of {each.marked_right + each.marked_wrong} marked",
        }
        for each in review.patterns
    ]
    if rows:
        print_table(rows)
        print()
    if not review.repeat_offenders:
        print(f"No repeat offenders in the last {review.memory_days} days.")
        return
    print(f"Repeat offenders in the last {review.memory_days} days:")
    print_table(
        [
            {
                "node": each.node,
                "device": (each.serial or each.name) if each.kind == "device" else "(any)",
                "incidents": each.incidents,
                "advice": _ADVICE.get(each.last_action, each.last_action),
                "patterns": ", ".join(each.patterns),
                "last": each.last_at[:16],
                "id": each.last_id,
            }
            for each in review.repeat_offenders
        ]
    )
