"""Slack, as a bot that edits its message, or through an incoming webhook, which only posts."""

import html
from typing import Any

from gpusleuth.act.page import Page
from gpusleuth.act.receivers.interface import Handle, Receiver
from gpusleuth.act.settings import SlackSettings
from gpusleuth.act.web import RefusedError, UnavailableError, Web
from gpusleuth.schemas.security import Secret

_NOT_EDITABLE = ("message_not_found", "cant_update_message", "edit_window_closed")
# The second line's can be mended in Slack or in the token's file, with no restart.
_PASSING = {
    *("ratelimited", "rate_limited", "internal_error", "fatal_error", "service_unavailable"),
    *("request_timeout", "invalid_auth", "token_expired", "token_revoked", "not_in_channel"),
}


def _text(text: str, *, bold: bool = False) -> dict[str, Any]:
    return {"type": "text", "text": text} | ({"style": {"bold": True}} if bold else {})


def _message(page: Page, prefix: str = "") -> dict[str, Any]:
    """Rich text is shown as it stands, so a job's words can mention no one and link nowhere."""
    state = page.ending or page.incident.severity
    heading = f"{prefix}[{state.upper()}] {page.title}"
    lines = [_text(heading, bold=True)]
    for name, fact in page.facts.items():
        lines += [_text(f"\n{name.capitalize()}: ", bold=True), _text(fact)]
    parts = [{"type": "rich_text_section", "elements": lines}]
    if page.command and not page.ending:
        parts.append({"type": "rich_text_preformatted", "elements": [_text(page.command)]})
    return {
        "text": html.escape(heading, quote=False),
        "blocks": [{"type": "rich_text", "elements": parts}],
        "parse": "none",
    }


_NO_PREVIEWS = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


class SlackBot(Receiver):
    pause_s = 1.2  # chat.update takes 50 a minute, and chat.postMessage one a second

    def __init__(self, settings: SlackSettings, key: str) -> None:
        self._settings, self._key, self._web = settings, key, Web(key)
        self._web.check(settings.api_url, self._headers())

    def reaches(self, page: Page) -> bool:
        return self._channel(page) is not None

    def send(self, page: Page, handle: Handle) -> Handle:
        if handle:
            answer = self._call("chat.update", _message(page) | handle)
            if answer.get("error") not in _NOT_EDITABLE:
                _checked(answer)
                return handle
            if page.ending:
                return handle
        channel = handle.get("channel") or self._channel(page)
        message = _message(page) | _NO_PREVIEWS | {"channel": channel}
        posted = _checked(self._call("chat.postMessage", message))
        return {name: str(posted.get(name)) for name in ("channel", "ts")}

    def _channel(self, page: Page) -> str | None:
        owners = page.incident.owners
        own = self._settings.owners.get(owners[0]) if len(owners) == 1 else None
        return own or self._settings.channel

    def _call(self, method: str, body: dict[str, Any]) -> dict[str, Any]:
        url = f"{self._settings.api_url}/{method}"
        answer = self._web.request("POST", url, body, self._headers()).checked()
        if not isinstance(answer, dict):
            raise UnavailableError(f"{self._settings.api_url} does not answer like Slack")
        return answer

    def _headers(self) -> dict[str, str]:
        assert self._settings.token
        token = self._settings.token.reveal(f"{self._key}.token").strip()
        return {"Authorization": f"Bearer {token}"}


def _checked(answer: dict[str, Any]) -> dict[str, Any]:
    """Slack answers 200 to most requests that it refuses."""
    if answer.get("ok") is True:
        return answer
    error = str(answer.get("error"))
    raise (UnavailableError if error in _PASSING else RefusedError)(f"Slack says {error}")


class SlackWebhook(Receiver):
    pause_s = 1
    updates_quietly = False

    def __init__(self, url: Secret, key: str) -> None:
        self._url, self._key, self._web = url, key, Web(key)
        self._web.check(url.reveal(key).strip(), {})

    def send(self, page: Page, handle: Handle) -> Handle:
        message = _message(page, "Update: " if handle and not page.ending else "") | _NO_PREVIEWS
        self._web.request("POST", self._url.reveal(self._key).strip(), message).checked()
        return {"posted": "yes"}
