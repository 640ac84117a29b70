"""A machine's log, line by line, also when pdsh or clush gathered it from many machines."""

import re
from collections import Counter
from collections.abc import Callable

from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.framing.journal import journal_json_row
from gpusleuth.shippers.framing.kernel import dmesg_row, kmsg_row
from gpusleuth.shippers.framing.syslog import HOST, monotonic_row, syslog_row
from gpusleuth.shippers.framing.unstamped import UNSTAMPED, unstamped_row
from gpusleuth.shippers.hostlist import BLOCK_RULE, BLOCK_TITLE, expand_hosts

PARSERS: dict[str, Callable[[str], Row | None]] = {
    "dmesg": dmesg_row,
    "kmsg": kmsg_row,
    "syslog": syslog_row,
    "journal-json": journal_json_row,
    # Last, so that it gets the lines that dmesg could have printed only when asked for.
    "journal-monotonic": monotonic_row,
}
# Output that more nodes than this share word for word singles out none of them.
MAX_BLOCK_HOSTS = 16

# Digits alone are srun's task label, and name[12] a process. `clush -bL` folds hosts into a list.
_HOST_PREFIX = re.compile(rf"(?!\d+:|[^\[]*\[\d+\]:)({HOST}(?:[\[,][\w.,\[\]-]{{1,500}})?):(?: |$)")
_BOOT = re.compile(r"-- (?:Reboot|Boot [0-9a-f]{32}) --")
_JOURNAL_NOTE = re.compile(r"-- (?:Logs begin at .*|Journal begins at .*|No entries) --")
_KMSG_PROPERTY = re.compile(r" [A-Z_]+=")


class MachineLines:
    """Remembers what later lines depend on: the block's hosts, and each host's last record."""

    def __init__(self, format: str) -> None:
        # People paste several commands' output into one file, so the others are tried too.
        self._is_unstamped = format == UNSTAMPED
        self._parsers = PARSERS if self._is_unstamped else {format: PARSERS[format]} | PARSERS
        self._block_hosts: list[str] = []
        self._in_title = False
        self._last: dict[str | None, tuple[str, Row]] = {}
        # How many lines each format has explained, "text" for none.
        self.formats: Counter[str] = Counter()

    def rows(self, line: str) -> list[Row]:
        """No row for pure framing; several for a line that clush folded from several hosts."""
        if not line.strip() or self._is_block_header(line):
            return []
        host = None
        rows = self._record(line, None)
        if rows is None and self._is_unstamped:
            rows = [unstamped_row(line)]
        if rows is None and (prefix := _HOST_PREFIX.match(line)):
            host = prefix[1]
            rest = line[prefix.end() :]
            rows = self._record(rest, host) if rest.strip() else []
        if rows is None:
            self.formats["text"] += 1
            # The line may be a prompt, after which nothing continues an earlier record.
            self._last.pop(None, None)
            return [{"channel": "job", "text": line}]
        if not rows or "node" in rows[0]:
            return rows
        hosts = _few(expand_hosts(host) or []) if host else self._block_hosts
        return [rows[0] | {"node": node} for node in hosts] or rows

    def _is_block_header(self, line: str) -> bool:
        """Follows the rule, host list and rule that clush -b and dshbak put above a block."""
        if BLOCK_RULE.fullmatch(line):
            self._in_title = not self._in_title
            return True
        title = BLOCK_TITLE.fullmatch(line) if self._in_title else None
        if title and (hosts := expand_hosts(title[1])):
            self._block_hosts = _few(hosts)
            self._last.pop(None, None)
            return True
        self._in_title = False
        return False

    def _record(self, line: str, host: str | None) -> list[Row] | None:
        for format, parse in self._parsers.items():
            if row := parse(line):
                self.formats[format] += 1
                self._last[host] = format, row
                return [row]
        if _JOURNAL_NOTE.fullmatch(line):
            self.formats["syslog"] += 1
            return []
        format, last = self._last.get(host, ("", {}))
        if _BOOT.fullmatch(line):
            node = {"node": last["node"]} if "node" in last else {}
            return [{"channel": "kernel", "text": line} | node]
        if format == "kmsg" and _KMSG_PROPERTY.match(line):
            return []
        if last and _continues(line, last["text"]):
            return [last | {"text": line.lstrip()}]
        return None


def _few(hosts: list[str]) -> list[str]:
    return hosts if len(hosts) <= MAX_BLOCK_HOSTS else []


def _continues(line: str, message: str) -> bool:
    """A message's later lines are indented, or with an old dmesg just repeat the driver's name."""
    driver, colon, _ = message.partition(": ")
    return line[0] in " \t" or bool(colon and line.startswith(driver + colon))
