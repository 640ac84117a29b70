"""An incident in the words that every receiver gets: masked, on single lines, and bounded."""

import hashlib
from dataclasses import dataclass

from gpusleuth.act.incidents import Incident
from gpusleuth.act.records import Drain
from gpusleuth.report import words
from gpusleuth.report.text import printable
from gpusleuth.schemas.verdict import Verdict
from gpusleuth.shippers.masking import masked_text

_LONGEST_LINE = 500
_MOST_NAMED, _MOST_QUOTED = 10, 3
_TOLD = {
    "held": "not drained",
    "dry_run": "would be drained, but this is a dry run",
    "begun": "is being drained",
    "drained": "drained",
    "failed": "could not be drained",
}


def plain(text: str, longest: int = _LONGEST_LINE) -> str:
    clean = printable(masked_text(text))
    return clean if len(clean) <= longest else clean[: longest - 3] + "..."


def _some(names: list[str], between: str = ", ") -> str:
    more = len(names) - _MOST_NAMED
    return between.join(names[:_MOST_NAMED]) + (f", and {more} more" if more > 0 else "")


def _job(verdict: Verdict) -> str:
    return f"{verdict.job} of {verdict.owner}" if verdict.owner else str(verdict.job)


def _drain(drain: Drain) -> str:
    return f"{drain.node} {_TOLD[drain.outcome]}" + (f" ({drain.why})" if drain.why else "")


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Page:
    # The same for as long as the page is open, whatever becomes of the incident.
    key: str
    incident: Incident
    # Why it is over, or None while it is open.
    ending: str | None = None

    @property
    def gist(self) -> str:
        """Changes with what is worth telling a person again."""
        lead = self.incident.lead
        return _digest(self.incident.severity, lead.pattern, lead.culprits, lead.action.kind)

    @property
    def detail(self) -> str:
        """Changes with every revision and every drain."""
        revisions = [(each.id, each.revision) for each in self.incident.verdicts]
        return _digest(revisions, [(d.node, d.outcome, d.why) for d in self.incident.drains])

    @property
    def title(self) -> str:
        return plain(f"{self.incident.lead.pattern}: {self.incident.lead.summary}")

    @property
    def command(self) -> str | None:
        """Whole or not at all: half a command might do something else."""
        command = self.incident.lead.action.command
        return command if command and plain(command, 4 * _LONGEST_LINE) == command else None

    @property
    def facts(self) -> dict[str, str]:
        incident, lead = self.incident, self.incident.lead
        quotes = [f"{words.place(e)}: {plain(e.text, 200)}" for e in lead.evidence[:_MOST_QUOTED]]
        facts = {
            "cluster": lead.cluster,
            "culprit": "; ".join(words.culprits(lead)),
            "confidence": lead.confidence,
            "jobs": _some([_job(each) for each in incident.verdicts if each.job]),
            "action": lead.action.text,
            "drain": _some(list(map(_drain, incident.drains)), "; "),
            "evidence": " | ".join(quotes),
            "more": f"gpusleuth explain {lead.id}" if lead.evidence else "",
        }
        return {name: plain(text, 2 * _LONGEST_LINE) for name, text in facts.items() if text}
