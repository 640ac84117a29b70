"""JSON over HTTP, with failures sorted into those that may pass and those that won't."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

import urllib3

from gpusleuth.report.text import printable
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.retry_after import asked_pause_s
from gpusleuth.schemas.security import Secret, Tls, is_http_url
from gpusleuth.sql.errors import reason

_TIMEOUT = urllib3.Timeout(connect=5, read=15)
_MOST_ANSWER_BYTES = 32 << 20
_LONGEST_QUOTE = 200
# A login may be mended by a new secret in its file.
_PASSING = (401, 403, 408, 429)


class UnavailableError(UserError):
    def __init__(self, problem: str, retry_after_s: float = 0) -> None:
        super().__init__(problem)
        self.retry_after_s = retry_after_s


class RefusedError(UserError):
    """The same request would be refused again."""


class Answer(NamedTuple):
    status: int
    body: Any  # decoded, if it is JSON
    retry_after_s: float

    def checked(self) -> Any:
        if 200 <= self.status < 300:
            return self.body
        said = self.body.get("message") if isinstance(self.body, dict) else None
        quote = printable(str(said or self.body or "").strip()[:_LONGEST_QUOTE])
        problem = f"HTTP {self.status} {quote}".strip()
        if self.status in _PASSING or self.status >= 500:
            raise UnavailableError(problem, self.retry_after_s)
        raise RefusedError(problem)


def revealed(secrets: Mapping[str, Secret], key: str) -> dict[str, str]:
    return {name: secret.reveal(f"{key}.{name}").strip() for name, secret in secrets.items()}


class Web:
    """No message repeats more of a URL than its host, since the rest may be a secret."""

    def __init__(self, key: str, tls: Tls | None = None, *, by_proxy: bool = True) -> None:
        self._key, self._tls, self._by_proxy = key, tls or Tls(), by_proxy

    def check(self, url: str, headers: Mapping[str, str]) -> None:
        if not is_http_url(url):
            raise UserError(f"{self._key}: give a URL such as https://host/path, with no password")
        for name, value in headers.items():
            if not re.fullmatch("[ -~]*", value):
                raise UserError(f"{self._key}: the header {name} must be printable ASCII")
        self._tls.check_files(f"{self._key}.tls")

    def request(
        self, method: str, url: str, body: object = None, headers: Mapping[str, str] = {}
    ) -> Answer:
        self.check(url, headers)
        usual = {"User-Agent": "gpusleuth", "Content-Type": "application/json; charset=utf-8"}
        sent = urllib3.HTTPHeaderDict(usual)
        sent.update(headers)
        try:
            with self._pool(url) as pool:
                response = pool.request(
                    method,
                    url,
                    body=None if body is None else json.dumps(body),
                    headers=sent,
                    timeout=_TIMEOUT,
                    retries=False,  # nor does it follow a redirect, with the headers
                    preload_content=False,
                )
                with response:
                    content: Any = response.read(_MOST_ANSWER_BYTES).decode(errors="replace")
        except urllib3.exceptions.HTTPError as error:
            raise UnavailableError(
                f"cannot reach {urlsplit(url).netloc}: {reason(error)}"
            ) from None
        with suppress(ValueError, RecursionError):
            content = json.loads(content)
        pause_s = asked_pause_s(response.headers.get("Retry-After", ""))
        return Answer(response.status, content, pause_s)

    def _pool(self, url: str) -> urllib3.PoolManager:
        parts = urlsplit(url)
        context = self._tls.context(f"{self._key}.tls") if parts.scheme == "https" else None
        proxy = getproxies_environment().get(parts.scheme)
        is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        if not proxy or not self._by_proxy or is_local or proxy_bypass(parts.netloc):
            return urllib3.PoolManager(ssl_context=context)
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = urllib3.util.parse_url(proxy).auth
        headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
        return urllib3.ProxyManager(proxy, proxy_headers=headers, ssl_context=context)
