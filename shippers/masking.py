"""Masks tokens, keys and passwords in text that is about to leave the node.

A job chooses the text, so every pattern takes linear time.
"""

import re
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

from gpusleuth.schemas.batch import Block

MASK = "[masked]"
_KEY_LINES = 120  # an RSA key of 8,192 bits has 100
_MOST_OPEN_KEYS = 1000


class _Rule(NamedTuple):
    hints: tuple[str, ...]  # in lower case; a text with none of them cannot match
    pattern: re.Pattern[str]  # its first group stays, and the rest of the match goes


def _rule(hints: str, kept: str, secret: str) -> _Rule:
    return _Rule(tuple(hints.split()), re.compile(f"({kept})(?:{secret})", re.ASCII))


_QUOTE = r"""\\?["']"""
_AFTER_ESCAPE = r"(?<=\\[nrt])|(?<=%[0-9A-F]{2})"
_DOTTED = r" \.{3,200}+ "  # Megatron's table of arguments
_ASSIGNED = rf"(?:{_QUOTE})? ?[:=] ?(?:b?{_QUOTE})?"
# Training logs are full of `token=` and `key=`, so a value must also look random.
_RANDOM = (
    r"(?!/\w+/[\w.-]+/|-?\d+\.\d+(?:e-?\d+|[mun]?s)?\b(?![\w.-]))"  # no path, no number
    r"(?=[\w+/.~%-]{0,64}[A-Za-z])(?=[\w+/.~%-]{0,64}\d|[\w-]{0,64}[a-z][A-Z]{2})[\w+/.~%-]{16,}=*"
)
_KEY = r"(?i:(?:api|access|secret|private|account|auth|license|wandb)[_-]?key)"
_PASSWORD = r"(?i:password|passwd|passphrase|secret|secret[_-]?(?:access[_-]?)?key)"
_WORD = r"""(?!(?:None|null|[Tt]rue|[Ff]alse)\b)[^\s"'\\=]\S*"""
_ARGUMENTS = r"(?:[^\s;&|]{1,200}+ ){0,8}?"

_RULES = (
    _rule(
        "hf_ ghp_ gho_ ghu_ ghs_ ghr_ npm_ akia asia aiza",
        rf"(?<![A-Za-z0-9])|{_AFTER_ESCAPE}",
        r"(?:hf|gh[pousr]|npm)_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}",
    ),
    _rule(
        "github_pat_ glpat- nvapi- wandb_v1_ pypi-ag xox ya29. sk-",
        rf"(?<![\w/.-])|{_AFTER_ESCAPE}",
        r"(?:github_pat_|glpat-|nvapi-|wandb_v1_|pypi-Ag|xox[abeprs]-|ya29\.)[\w.-]{20,}"
        r"|sk-(?=[\w-]{0,40}[A-Za-z0-9]{20}|ant-|proj-)[\w-]{20,}",
    ),
    _rule("eyj", rf"(?<![\w-])|{_AFTER_ESCAPE}", r"eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*"),
    # After a colon comes a port and a path, or a password, which may hold a slash too.
    _rule("://", r"://[^\s/:@]{0,200}+:", r"(?:[^\s/]{1,500}|(?!\d+/)[^\s@]{1,200}+)(?=@[\w\[])"),
    # The user may be a mail address.
    _rule("://", r"://[^\s/:@]{1,200}+@[^\s/:@]{1,200}+:", r"[^\s/]{1,500}(?=@[\w\[])"),
    _rule("://", r"://", r"(?=[\w-]{0,200}\d)[\w-]{20,200}+(?=@\w)"),
    _rule("curl", r"(?<![\w-])(?:-u|--user) [\"']?[\w.@-]{1,100}+:", r"[^\s\"']+"),
    _rule("hooks.slack.com", r"hooks\.slack\.com/services/", r"[\w/]+"),
    _rule(
        "authorization",
        rf"(?i:authorization{_ASSIGNED}(?:bearer|basic|token|api-?key) +)",
        r"[\w+/.~-]{4,}=*",
    ),
    _rule("bearer", r"(?i:bearer) ", _RANDOM),
    _rule("sig", r"[?&;](?i:sig|(?:x-amz-|x-goog-)?signature)=", r"[\w+/%=-]{16,}"),
    _rule("token key", rf"(?:(?i:token)|{_KEY})(?:{_ASSIGNED}|{_QUOTE}, {_QUOTE})", _RANDOM),
    _rule("token key", rf"(?:(?i:token)|{_KEY}){_DOTTED}|(?:(?i:_token)|{_KEY}) ", _RANDOM),
    _rule(
        "pass secret _pwd",
        rf"{_PASSWORD}(?:{_DOTTED})|[A-Z]_(?:PASS|PWD)=(?![/\d]\S?(?:\s|$))",
        _WORD,
    ),
    _rule("pass secret", rf"<{_PASSWORD}>", r"[^<]{1,500}+(?=</)"),
    _rule("token key", rf"(?<![\w-])--[\w-]{{0,30}}(?:token|{_KEY}) ", _RANDOM),
    _rule("login", rf"wandb login (?:--relogin )?|login\((?:key=)?{_QUOTE}", _RANDOM),
    _rule("login sshpass", rf"(?:login|sshpass) {_ARGUMENTS}-p ", _WORD),
    _rule("mysql", rf"mysql\w{{0,8}} {_ARGUMENTS}-p", _WORD),
    # A .netrc, on one line or on several.
    _rule("pass", r"\blogin \S{1,200}+ password ", _WORD),
    _rule("pass", r"(?<![\w-])password ", _RANDOM),
    _rule("pwd=", r"; ?(?i:pwd)=(?!/)", r"[^\s;]+"),
    _rule("cookie", rf"(?i:cookie)(?:{_QUOTE})?: (?:{_QUOTE})?[\w.-]{{1,100}}+=", r"[^\"'\n]+"),
    _rule(
        "pass secret",
        rf"{_PASSWORD}(?:{_QUOTE})?(?:[:=] ?| = |(?<=[\"']), )b?{_QUOTE}",
        r"""(?<=")[^"\n]{1,500}?(?=\\?"|$)|(?<=')[^'\n]{1,500}(?='|$)""",
    ),
    _rule(
        "pass secret", rf"{_PASSWORD}(?:=| = )|(?<![\w-])--[\w-]{{0,30}}{_PASSWORD} (?!-)", _WORD
    ),
    # Prose goes on after the colon, as in "cannot get secret: connection refused".
    _rule("pass secret", rf"{_PASSWORD}: ", rf"(?=\S{{0,200}}\d|\S{{1,200}}$){_WORD}"),
    _rule("private", r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----", r".{16,}"),
)
_HINTS = tuple({hint for rule in _RULES for hint in rule.hints})
_KEY_EDGE = re.compile(r"-----(BEGIN|END) [A-Z ]{0,20}PRIVATE KEY")
_KEY_LINE = re.compile(r"(?<![^\s:\]])(?:[A-Za-z0-9+/]{16,}+=*+|[A-Za-z0-9+/]++=++)(?=\s?$)")


def _masked(text: str, rules: Sequence[_Rule]) -> str:
    lowered = text.lower()
    for hints, pattern in rules:
        if any(map(lowered.__contains__, hints)):
            text = pattern.sub(rf"\1{MASK}", text)
    return text


def masked_text(text: str) -> str:
    return _masked(text, _RULES)


class Masker:
    """Remembers in which sources a private key has begun, since it spans lines and ticks."""

    def __init__(self) -> None:
        self._key_lines_left: dict[object, int] = {}

    def masked(self, block: Block) -> Block:
        if isinstance(shared := block.shared.get("text"), str):
            block = Block(
                block.signal, block.columns, block.shared | {"text": _masked(shared, _RULES)}
            )
        if not (texts := block.columns.get("text")):
            return block
        # Most lines of a training log count tokens, and none names its secret so.
        lowered = "\n".join(map(str, texts)).lower().replace("tokens", "s")
        if found := set(filter(lowered.__contains__, _HINTS)):
            rules = [rule for rule in _RULES if not found.isdisjoint(rule.hints)]
            texts = [_masked(text, rules) if isinstance(text, str) else text for text in texts]
        elif not self._key_lines_left:
            return block
        if self._key_lines_left or "private" in found:
            sources = block.columns.get("source_id") or repeat(block.shared.get("source_id"))
            texts = list(map(self._without_key, texts, sources))
        return Block(block.signal, block.columns | {"text": texts}, block.shared)

    def _without_key(self, text: Any, source: object) -> Any:
        if not isinstance(text, str):
            return text
        left = self._key_lines_left.pop(source, 0)
        if edges := _KEY_EDGE.findall(text):
            left = _KEY_LINES if edges[-1] == "BEGIN" else 0
        elif left:
            text, left = _KEY_LINE.sub(MASK, text), left - 1
        if left:
            self._key_lines_left[source] = left
            if len(self._key_lines_left) > _MOST_OPEN_KEYS:
                del self._key_lines_left[next(iter(self._key_lines_left))]
        return text
