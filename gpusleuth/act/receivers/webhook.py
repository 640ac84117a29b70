"""Any service that takes JSON."""

from gpusleuth.act.page import Page, plain
from gpusleuth.act.receivers.interface import Handle, Receiver
from gpusleuth.act.settings import WebhookSettings
from gpusleuth.act.web import Web, revealed


class Webhook(Receiver):
    pause_s = 0.1

    def __init__(self, settings: WebhookSettings, key: str) -> None:
        self._settings, self._key, self._web = settings, key, Web(key, settings.tls)
        self._web.check(*self._address())

    def send(self, page: Page, handle: Handle) -> Handle:
        incident = page.incident
        event = "closed" if page.ending else "updated" if handle else "opened"
        body = {
            "page": page.key,
            "event": event,
            "ending": page.ending,
            "incident": incident.id,
            "cluster": incident.lead.cluster,
            "severity": incident.severity,
            "fault": incident.fault,
            "pattern": incident.lead.pattern,
            "title": page.title,
            "nodes": list(map(plain, incident.nodes)),
            "jobs": list(map(plain, incident.jobs)),
            "owners": list(map(plain, incident.owners)),
            "facts": page.facts,
            "command": page.command,
            "verdicts": [{"id": v.id, "revision": v.revision} for v in incident.verdicts],
        }
        url, headers = self._address()
        headers["Idempotency-Key"] = f"{page.key}-{event}-{page.detail}"
        self._web.request("POST", url, body, headers).checked()
        return {"event": event}

    def _address(self) -> tuple[str, dict[str, str]]:
        url = self._settings.url.reveal(f"{self._key}.url").strip()
        return url, revealed(self._settings.headers, f"{self._key}.headers")
