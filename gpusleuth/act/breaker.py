"""The cap on drains. Many at once more likely show a fault in the diagnosis than in the fleet."""

from datetime import UTC, datetime

from msgspec.structs import replace

from gpusleuth.act.memory import Memory
from gpusleuth.act.records import Breaker, Heard
from gpusleuth.act.settings import DrainSettings
from gpusleuth.schemas.verdict import Action, Verdict

PATTERN = "drain_breaker"
_ADVICE = Action(
    "reset_breaker",
    False,
    "Check that the drains were right, and drain by hand the nodes that were held back."
    " No node is drained until a person resets the breaker.",
    "gpusleuth act reset --reason checked",
)


def admit(memory: Memory, settings: DrainSettings) -> bool:
    """Counts one more drain, or trips."""
    now_ms = memory.now_ms()
    since_ms = now_ms - 60_000 * settings.window_minutes
    recent = [at_ms for at_ms in memory.breaker.drains_ms if at_ms > since_ms]
    if len(recent) < settings.most_nodes:
        memory.put("", Breaker([*recent, now_ms]))
        return True
    memory.put("", Breaker(recent, now_ms))
    memory.audit(kind="breaker", outcome="tripped", detail=_excess(settings))
    return False


def _excess(settings: DrainSettings) -> str:
    return f"more nodes than {settings.most_nodes} were due in {settings.window_minutes:g} minutes"


def notices(memory: Memory, settings: DrainSettings, cluster: str) -> list[Verdict]:
    """A trip is an incident like any other, which a reset resolves. It is never published."""
    tripped_ms = memory.breaker.tripped_ms
    id, now = f"breaker-{cluster}-{tripped_ms}", datetime.fromtimestamp(memory.now_ms() / 1000, UTC)
    told = [each.verdict for each in memory.all(Heard).values() if each.verdict.pattern == PATTERN]
    news = [
        replace(verdict, status="resolved", revision=2, updated_at=now)
        for verdict in told
        if verdict.id != id and verdict.status == "open"
    ]
    if tripped_ms and id not in memory.all(Heard):
        trip = Verdict(
            id=id,
            pattern=PATTERN,
            severity="critical",
            confidence="high",
            cluster=cluster,
            updated_at=now,
            summary=f"Draining has stopped: {_excess(settings)}",
            action=_ADVICE,
        )
        news.append(trip)
    return news
