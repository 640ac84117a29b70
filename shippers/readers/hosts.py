"""Tells whose each line is, in a command's output that was gathered from many machines."""

import re

from gpusleuth.shippers.framing.syslog import HOST
from gpusleuth.shippers.hostlist import BLOCK_RULE, BLOCK_TITLE, expand_hosts

# Words that tools themselves print before a colon. Digits alone are srun's task label.
_NO_HOST = (
    r"\d+|GPU|CPU|CA|NVML|State|Rate|LMC|Timestamp|(?i:error|warning|note|info|host|hostname|node)"
    r"|ibwarn|perfquery|pcilib|lspci|clush|ssh|sudo|bash|srun|slurmstepd"
)
_PREFIX = re.compile(rf"(?!(?:{_NO_HOST}):)({HOST}):(?: |$)")
# What a shell loop over hosts echoes. Without a digit, the word could be any heading.
_LOOP_TITLE = re.compile(
    rf"(?:[=#*-]{{2,40}} ?|# |(?=(?i:host|node)\w*: ))(?:(?i:host|hostname|node):? )?"
    rf"(?![\w.-]*mlx\d)(?=[A-Za-z][\w.-]*\d)({HOST})(?<!-):? ?[=#*-]*"
)


class HostLines:
    """Follows pdsh and clush prefixes, the blocks of clush -b and dshbak, and `== host ==`."""

    def __init__(self) -> None:
        self._block: tuple[str, ...] = ()
        self._in_title = False

    def split(self, line: str) -> tuple[tuple[str, ...], str]:
        """The hosts that printed the line, if known, and what they printed: nothing for a title."""
        if BLOCK_RULE.fullmatch(line):
            self._in_title = not self._in_title
            return (), ""
        title = BLOCK_TITLE.fullmatch(line) if self._in_title else _LOOP_TITLE.fullmatch(line)
        if title and (hosts := expand_hosts(title[1])):
            self._block = tuple(hosts)
            return (), ""
        self._in_title = False
        if prefix := _PREFIX.match(line):
            return (prefix[1],), line[prefix.end() :]
        return self._block, line
