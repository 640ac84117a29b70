"""PagerDuty's Events API v2."""

from gpusleuth.act.page import Page, plain
from gpusleuth.act.receivers.interface import Handle, Receiver
from gpusleuth.act.settings import PagerDutySettings
from gpusleuth.act.web import Web

_PAUSE_WHEN_THROTTLED_S = 30


class PagerDuty(Receiver):
    pause_s = 0.5  # it takes 120 events a minute for each key
    updates_quietly = False  # a trigger opens a new alert if a person has resolved the last

    def __init__(self, settings: PagerDutySettings, key: str) -> None:
        self._settings, self._key, self._web = settings, key, Web(key)
        self._routing_key()

    def send(self, page: Page, handle: Handle) -> Handle:
        incident = page.incident
        event: dict[str, object] = {
            "routing_key": self._routing_key(),
            "dedup_key": f"gpusleuth-{page.key}",
            "event_action": "resolve" if page.ending else "trigger",
        }
        if not page.ending:
            event["client"] = "gpusleuth"
            event["payload"] = {
                "summary": page.title,
                "source": plain(incident.nodes[0] if incident.nodes else incident.lead.cluster),
                "severity": incident.severity,
                "group": incident.lead.cluster,
                "class": plain(incident.lead.pattern),
                "custom_details": page.facts | ({"command": page.command} if page.command else {}),
            }
        answer = self._web.request("POST", self._settings.url, event)
        if answer.status == 429:
            answer = answer._replace(
                retry_after_s=max(answer.retry_after_s, _PAUSE_WHEN_THROTTLED_S)
            )
        answer.checked()
        return {}

    def _routing_key(self) -> str:
        return self._settings.routing_key.reveal(f"{self._key}.routing_key").strip()
