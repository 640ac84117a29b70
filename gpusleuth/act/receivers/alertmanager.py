"""Prometheus Alertmanager's API v2."""

from datetime import UTC, datetime, timedelta

from gpusleuth.act.page import Page, plain
from gpusleuth.act.receivers.interface import Handle, Receiver
from gpusleuth.act.settings import AlertmanagerSettings
from gpusleuth.act.web import Web, revealed

# Far longer than the refresh, so that a restart of `act` does not end an alert and fire it again.
_LASTS = timedelta(hours=6)
# Clocks differ, and Alertmanager takes an alert to be firing until its end has passed.
_ALREADY = timedelta(seconds=5)


def _labels(page: Page) -> Handle:
    incident, lead = page.incident, page.incident.lead
    labels = {
        "alertname": "GpusleuthIncident",
        "incident": page.key,
        "cluster": lead.cluster,
        "severity": incident.severity,
        "fault": incident.fault,
        "pattern": lead.pattern,
        "node": incident.nodes[0] if len(incident.nodes) == 1 else "",
        "job_id": lead.job or "",
        "owner": lead.owner or "",
    }
    return {name: plain(value) for name, value in labels.items() if value}


class Alertmanager(Receiver):
    refresh_s = 60  # it keeps alerts in memory only

    def __init__(self, settings: AlertmanagerSettings, key: str) -> None:
        self._settings, self._key, self._web = settings, key, Web(key, settings.tls)
        self._url = settings.url.removesuffix("/api/v2/alerts") + "/api/v2/alerts"
        self._web.check(self._url, self._headers())

    def send(self, page: Page, handle: Handle) -> Handle:
        """Other labels would be another alert, so they change only when its route may."""
        now, labels = datetime.now(UTC), _labels(page)
        is_rerouted = any(handle.get(name) != labels[name] for name in ("severity", "fault"))
        ends = {}
        if handle and (page.ending or is_rerouted):
            ends[now - _ALREADY] = handle
        if not page.ending:
            ends[now + _LASTS] = handle = labels if is_rerouted else handle
        notes = page.facts | {"summary": page.title}
        notes |= {"command": page.command} if page.command else {}
        alerts = [
            {"labels": own, "annotations": notes, "endsAt": end.isoformat()}
            | {"startsAt": min(end, now).isoformat()}
            for end, own in ends.items()
        ]
        self._web.request("POST", self._url, alerts, self._headers()).checked()
        return handle

    def _headers(self) -> dict[str, str]:
        return revealed(self._settings.headers, f"{self._key}.headers")
