"""Fills in an explanation from the store."""

from collections.abc import Sequence

import msgspec

from gpusleuth.detectors.catalog import Catalog
from gpusleuth.investigate.explanation import Cost, Explanation, Feedback, Line
from gpusleuth.investigate.plots import plots_of
from gpusleuth.investigate.scope import Scope, scope_of
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.verdict import Verdict
from gpusleuth.sql.history import records_of
from gpusleuth.sql.reader import Reader, Wanted

_LINES_AROUND = 3
_MOST_CULPRITS = 8
_MOST_MATCHED = 200


def find_verdict(reader: Reader, id: str | None, job: str | None) -> Verdict:
    """By its id, or a job's newest alarm, or else its newest verdict."""
    if (id is None) == (job is None):
        raise UserError("name either a verdict's id or a job")
    if id is not None:
        return reader.verdict(id)
    if not (found := reader.verdicts(job)):
        raise UserError(f"job {job} has no verdict, which does not prove it healthy")
    return next((verdict for verdict in found if verdict.is_alarm), found[0])


def add_costs(explanation: Explanation, reader: Reader) -> None:
    verdicts = [explanation.verdict, *explanation.related]
    asked = {"cluster": verdicts[0].cluster, "ids": [verdict.id for verdict in verdicts]}
    explanation.costs = msgspec.convert(reader.named("cost", asked), list[Cost])
    marks = msgspec.convert(reader.named("marks", asked), list[Feedback])
    explanation.feedback = marks[0] if marks else None


def add_illustrations(explanation: Explanation, reader: Reader) -> None:
    scope = scope_of(explanation.verdict)
    explanation.plots += plots_of(explanation.verdict, reader)
    for cited in explanation.cited:
        place: Scope = {"source": cited.source, "node": cited.node or "", "line": cited.line or 0}
        wanted: Scope = {"text": cited.text.strip()[:_MOST_MATCHED], "around": _LINES_AROUND}
        rows = reader.named("context", scope | place | wanted)
        if any(row["is_cited"] for row in rows):
            explanation.context[cited] = msgspec.convert(rows, list[Line], strict=False)


def _blind_spots(verdict: Verdict, reader: Reader, nodes: Sequence[str]) -> list[str]:
    return [
        f"The source {row['source']} on {row['node']} was {row['state']}"
        + (f": {row['problem']}" if row["problem"] else "")
        for row in reader.named("blind_spots", {**scope_of(verdict), "nodes": nodes})
    ]


def explain_stored(reader: Reader, verdict: Verdict, catalog: Catalog) -> Explanation:
    family = reader.matching(Wanted(incident=verdict.caused_by or verdict.id))
    explanation = Explanation.of(verdict, family, catalog)
    add_costs(explanation, reader)
    few = msgspec.structs.replace(verdict, culprits=verdict.culprits[:_MOST_CULPRITS])
    records = {(record.node, record.device): record for record in records_of(reader, [few])[0]}
    explanation.history = list(records.values())
    explanation.blind_spots = _blind_spots(verdict, reader, [node for node, _ in records])
    return explanation
