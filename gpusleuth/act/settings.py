"""The `act` section of the configuration."""

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpusleuth.schemas.security import HttpUrl, OptionalTls, Secret, is_http_url
from gpusleuth.schemas.settings import Section
from gpusleuth.schemas.vitals import Listen
from gpusleuth.shippers.hostlist import MAX_HOSTS, expand_hosts

Fault = Literal["hardware", "software"]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,63}$")]
_WILDCARDS = re.compile(r"[\w.*?-]+(,[\w.*?-]+)*", re.ASCII)


@lru_cache(maxsize=256)
def _hosts_and_wildcards(nodes: str) -> tuple[frozenset[str], list[str]]:
    if _WILDCARDS.fullmatch(nodes):
        names, wildcards = [], nodes.split(",")
    elif (expanded := expand_hosts(nodes)) is None:
        raise ValueError(f"give up to {MAX_HOSTS} nodes, as gpu-[01-04],login1 or as gpu-*")
    else:
        names, wildcards = expanded, []
    # Verdicts name a node without its domain.
    short = [name.partition(".")[0] for name in (*names, *wildcards) if not set(name) & {"*", "?"}]
    return frozenset(name.lower() for name in (*names, *short)), wildcards


def is_among(node: str, nodes: str) -> bool:
    """Raises ValueError unless `nodes` is a host list, or names with wildcards."""
    names, wildcards = _hosts_and_wildcards(nodes)
    forms = (form.lower() for each in wildcards for form in (each, each.partition(".")[0]))
    return node.lower() in names or any(fnmatchcase(node.lower(), form) for form in forms)


def _checked_nodes(nodes: str) -> str:
    _hosts_and_wildcards(nodes)
    return nodes


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _checked_url(url: Secret) -> Secret:
    if url.text is not None and not is_http_url(url.text.strip()):
        raise ValueError("give a URL such as https://host/path, with no password")
    return url


SecretUrl = Annotated[Secret, AfterValidator(_checked_url)]
Nodes = Annotated[str, AfterValidator(_checked_nodes)]
OneOrMore = BeforeValidator(_as_list)
Headers = Annotated[dict[Name, Secret], Field(default_factory=dict)]


class SlackSettings(Section):
    token: Secret | None = None
    """A bot token with the scope `chat:write`."""
    channel: str | None = None
    """Where the bot posts."""
    owners: dict[str, str] = Field(default_factory=dict)
    """A member or channel id for each job owner, used instead of `channel`."""
    webhook_url: SecretUrl | None = None
    """An incoming webhook, instead of the three above. It cannot edit."""
    api_url: HttpUrl = "https://slack.com/api"
    """For a relay, or GovSlack."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        is_bot = self.token and (self.channel or self.owners) and not self.webhook_url
        is_webhook = self.webhook_url and not (self.token or self.channel or self.owners)
        if not (is_bot or is_webhook):
            raise ValueError("give token and channel, or webhook_url alone")
        return self


class PagerDutySettings(Section):
    routing_key: Secret
    """The integration key, for the Events API v2."""
    url: HttpUrl = "https://events.pagerduty.com/v2/enqueue"
    """The EU region has its own."""


class AlertmanagerSettings(Section):
    url: HttpUrl
    """Without `/api/v2/alerts`."""
    headers: Headers
    """Such as `Authorization`."""
    tls: OptionalTls = None
    """For a private authority."""


class WebhookSettings(Section):
    url: SecretUrl
    """Where each change is posted."""
    headers: Headers
    """Such as `Authorization`."""
    tls: OptionalTls = None
    """For a private authority."""


class ReceiverSettings(Section):
    slack: SlackSettings | None = None
    pagerduty: PagerDutySettings | None = None
    alertmanager: AlertmanagerSettings | None = None
    webhook: WebhookSettings | None = None

    @model_validator(mode="after")
    def _one_service(self) -> Self:
        if sum(service is not None for _, service in self) != 1:
            raise ValueError("give one of slack, pagerduty, alertmanager and webhook")
        return self


class Route(Section):
    to: Annotated[list[Name], OneOrMore]
    """Receivers. `[]` tells no one."""
    fault: Fault | None = None
    """Only `hardware`, or only `software`."""
    severity: Literal["warning", "critical"] = "warning"
    """This or graver."""
    patterns: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Only these patterns."""
    owners: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Only these people's jobs."""
    nodes: Nodes | None = None
    """Only with a culprit among these."""


class KubernetesSettings(Section):
    url: HttpUrl | None = None
    """The API server. In a pod, leave all this out."""
    token: Secret | None = None
    """A bearer token."""
    tls: OptionalTls = None
    """Its authority, or a client certificate."""


class DrainSettings(Section):
    scheduler: Literal["slurm", "kubernetes"] | None = None
    """Without one, a dry run does not look at the node."""
    dry_run: bool = True
    """Only record what would be drained."""
    most_nodes: int = Field(default=3, ge=1, le=1000)
    """In one window. The next trips the breaker."""
    window_minutes: float = Field(default=60, gt=0, le=10080)
    """The length of that window."""
    stale_after_minutes: float = Field(default=10, gt=0, le=1440)
    """An older verdict drains nothing."""
    never: Annotated[list[Nodes], OneOrMore] = Field(default_factory=list)
    """Nodes to leave alone."""
    evict: bool = False
    """In Kubernetes, also evict the pods that hold GPUs."""
    kubernetes: KubernetesSettings = KubernetesSettings()

    @model_validator(mode="after")
    def _has_scheduler(self) -> Self:
        if not self.dry_run and not self.scheduler:
            raise ValueError("dry_run: false needs scheduler: slurm or kubernetes")
        if self.evict and self.scheduler != "kubernetes":
            raise ValueError("evict needs scheduler: kubernetes")
        return self


class ActSettings(Section):
    receivers: dict[Name, ReceiverSettings] = Field(default_factory=dict)
    """Each has a name, and one service."""
    routes: list[Route] = Field(default_factory=list)
    """The first that matches decides. With none, every receiver gets all."""
    gather_seconds: float = Field(default=10, ge=0, le=600)
    """How long a new incident waits for its other verdicts."""
    stale_after_minutes: float = Field(default=60, gt=0, le=1440)
    """An older verdict opens no page."""
    close_after_hours: float = Field(default=24, gt=0, le=720)
    """A job's page closes after this long without news."""
    drain: DrainSettings = DrainSettings()
    listen: Listen | None = None
    """Where to serve metrics and health. Flag: `--listen`."""

    @model_validator(mode="after")
    def _routes_lead_somewhere(self) -> Self:
        for number, route in enumerate(self.routes):
            if unknown := [name for name in route.to if name not in self.receivers]:
                raise ValueError(f"routes[{number}] names {unknown[0]}, which is no receiver")
        return self
