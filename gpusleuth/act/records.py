"""What `act` remembers. Each kind is stored under its tag, so fields only grow, with defaults."""

from typing import Literal

import msgspec

from gpusleuth.schemas.verdict import Verdict


class Heard(msgspec.Struct, frozen=True, tag="verdict"):
    """A verdict's highest revision, under its id."""

    verdict: Verdict
    first_ms: int
    last_ms: int
    # Some revision came in time to open a page.
    is_fresh: bool


class Sent(msgspec.Struct, frozen=True, tag="page"):
    """An open page, under `RECEIVER/ANCHOR`."""

    receiver: str
    # The verdict that it was opened for. The page follows that verdict into any incident.
    anchor: str
    opened_ms: int
    sent_ms: int
    gist: str
    detail: str
    # What the service needs to find it again.
    handle: dict[str, str] = {}


class Drain(msgspec.Struct, frozen=True, tag="drain"):
    """The last decision about one node of one verdict, under `VERDICT/NODE`."""

    verdict: str
    revision: int
    node: str
    # `held` is weighed again at the next revision. `begun` is finished after a restart.
    outcome: Literal["held", "dry_run", "begun", "drained", "failed"]
    why: str
    at_ms: int


class Breaker(msgspec.Struct, frozen=True, tag="breaker"):
    """The one under the empty key. A reset replaces it with a new one."""

    drains_ms: list[int] = []
    tripped_ms: int | None = None


class Silence(msgspec.Struct, frozen=True, tag="silence"):
    nodes: str
    until_ms: int
    reason: str
    by: str


class Dismissal(msgspec.Struct, frozen=True, tag="dismissal"):
    """A person has closed the incident, under its id."""

    by: str


class Duty(msgspec.Struct, frozen=True, tag="duty"):
    """The one under the empty key: when an `act` last had the turn, and how it was set up."""

    seen_ms: int
    setup: str


class Entry(msgspec.Struct, frozen=True, kw_only=True, tag="audit"):
    """A row on its way to the table `actions`."""

    time_ms: int
    kind: Literal["page", "drain", "breaker", "silence", "verdict"]
    outcome: str
    incident: str = ""
    target: str = ""
    detail: str = ""
    by: str = "act"


Record = Heard | Sent | Drain | Breaker | Silence | Dismissal | Duty | Entry
