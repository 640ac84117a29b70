"""One incident is one verdict, whose revisions only rise."""

import msgspec

from gpusleuth.detectors.stamps import as_datetime
from gpusleuth.schemas.verdict import Verdict


def _gist(verdict: Verdict) -> Verdict:
    """Timings differ a little at each look, and that alone is no news."""
    return msgspec.structs.replace(verdict, scene=msgspec.structs.replace(verdict.scene, busy_s=[]))


def revise(published: dict[str, Verdict], current: list[Verdict], at_ms: int) -> list[Verdict]:
    """The verdicts that differ from what was said before. They are noted in `published`."""
    now = as_datetime(at_ms)
    latest = {verdict.id: verdict for verdict in current}
    for said in published.values():
        if said.id not in latest and said.status == "open":
            latest[said.id] = msgspec.structs.replace(said, status="resolved")
    revised = []
    for verdict in latest.values():
        if before := published.get(verdict.id):
            verdict.revision, verdict.updated_at = before.revision, before.updated_at
            # A running summary cites its latest reading, but the incident began when it began.
            verdict.started_at = min(filter(None, (verdict.started_at, before.started_at)))
            if _gist(verdict) == _gist(before):
                continue
            verdict.revision += 1
        verdict.updated_at, verdict.started_at = now, verdict.started_at or now
        published[verdict.id] = verdict
        revised.append(verdict)
    return revised
