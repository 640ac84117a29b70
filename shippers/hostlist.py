"""Host lists as Slurm, pdsh and ClusterShell fold them: `gpu-[01-03,07],login1`."""

import re
from itertools import product
from math import prod

MAX_HOSTS = 20_000
HOST_NAME = re.compile(r"[A-Za-z][\w.-]{0,252}")
# clush -b and dshbak put a list between two rules, above the output that its hosts share.
BLOCK_RULE = re.compile(r"-{15,16}")
BLOCK_TITLE = re.compile(r"(\S+)(?: \(\d+\))?")

_BRACKETS = r"\[\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*+\]"
_PATTERN = re.compile(rf"(?:[\w.-]{{1,64}}+|{_BRACKETS}){{1,8}}+", re.ASCII)
_LIST = re.compile(rf"{_PATTERN.pattern}(?:,{_PATTERN.pattern})*+", re.ASCII)


def _choices(brackets: str) -> list[str] | None:
    choices: list[str] = []
    for run in brackets.split(","):
        low, _, high = run.partition("-")
        numbers = range(int(low), int(high or low) + 1)
        if not numbers or len(choices) + len(numbers) > MAX_HOSTS:
            return None
        choices.extend(str(number).zfill(len(low)) for number in numbers)
    return choices


def expand_hosts(text: str) -> list[str] | None:
    """The names in order, or None if the text is no host list or holds more than MAX_HOSTS."""
    if not _LIST.fullmatch(text):
        return None
    hosts: list[str] = []
    for pattern in _PATTERN.findall(text):
        parts = [
            (_choices(part) or []) if index % 2 else [part]
            for index, part in enumerate(re.split(r"[\[\]]", pattern))
        ]
        if not 0 < prod(map(len, parts)) <= MAX_HOSTS - len(hosts):
            return None
        hosts.extend(map("".join, product(*parts)))
    return hosts
