"""The machine in a file's path, as people name the logs that they save."""

import re
from pathlib import PurePath

from gpusleuth.shippers.identity import DATE_IN_NAME, unpacked_name

_LOG_KIND = (
    r"(?:dmesg(?:[-_][tx](?!-\d))?|journalctl(?:[-_]k)?|journal|kmsg|kern|kernel|syslog|messages)"
)
_FILLER = (
    rf"(?:{_LOG_KIND}\d*|logs?|txt|text|out|output|json|jsonl|raw|iso|gz|bak|old|new|prev|previous"
    r"|current|latest|last|boot|reboot|before|after|crash|full|tail|all|copy|saved|errors?|xids?\d*"
    r"|nvidia-bug-report|nvrm|grep|var|tmp|sosreport|from|of|on|\(\d+\))"
)
_FILLER_AT_EDGE = re.compile(
    rf"^[-_. ]+|[-_. ]+$|^{_FILLER}(?=[-_. ](?!\d+$)|$)|[-_. ]{_FILLER}$|(?<=[a-z])\.\d$"
    r"|(?<=log)\.\d{2,3}$",
    re.IGNORECASE,
)
_NOT_A_HOST = re.compile(
    r"(?:nodes?|hosts?|machines?|servers?|gpus?|workers?|cluster|system|nvidia|data|debug|inputs?)"
    rf"|(?:{_FILLER}|incident|ticket|case|issue|bug|job|slurm|run|attempt|rank|try)[-_. ]?\d*"
    r"|(?:session|paste|terminal|console|typescript|screenlog|putty|notes?|archive)[-_. ]?\d*"
    r"|downloads?|desktop|documents|results?|files|support|bundle",
    re.IGNORECASE,
)
_TOOL = (
    r"(?:nvidia|rocm|amd|nv)?[-_ ]?smi|dcgmi?|diag(?:nostics?)?|nvlinks?|[dp]mon|ibstat(?:us)?"
    r"|perfquery|lspci|ipmi(?:tool)?|sel|metrics|scrapes?|counters|telemetry|xml|csv|tsv|prom"
    r"|gpu[-_]?(?:stats?|status|state|info|health|query|usage|util|mem(?:ory)?|temps?|clocks)"
)
_OPTION = (
    r"[qxaesl]|v{1,3}|nn|r[1-4]|level[1-4]|query|e?list|static|metric|exporter|ecc|ras|remap\w*"
    r"|rows|status|errors|power|clocks?|temp\w*|perf\w*|throttle|pcie?|apps|mlx\d_\d+|gpu|idle|load"
)
_TOOL_WORDS = re.compile(
    rf"(?<![^-_. ])(?:{_TOOL})(?:[-_. ]+(?:{_TOOL}|{_OPTION}))*(?![^-_. ])(?![-_]\d{{1,3}}\b)",
    re.IGNORECASE,
)
_WORD = re.compile(r"(?=.*[A-Za-z])[A-Za-z0-9][\w.-]*|\d+(?:\.\d+){3}", re.ASCII)
_HOST_NAME = re.compile(
    rf"(?!.*(?<![a-z])(?:{_LOG_KIND}|s?xids?|nvrm|gsp|smi|lspci|ibstat|errors?)(?![a-z]))"
    r"[a-z][a-z0-9.-]+|\d+(?:\.\d+){3}",
    re.IGNORECASE,
)


def node_from_path(relative_path: PurePath | str) -> str | None:
    """The host in the path of a machine's file: what is left without generic words and dates."""
    # A citation, as in gpu-043.tgz!dmesg.txt, counts as the path that it unpacks to.
    path = PurePath(*(unpacked_name(PurePath(part)) for part in str(relative_path).split("!")))
    # A host is told by where it stands beside the word for a log, so one stands in for a tool.
    parts = [_TOOL_WORDS.sub("dmesg", part) for part in reversed(path.parts)]
    words = [word for part in parts if (word := _word_in(part))]
    hosts = list(filter(_HOST_NAME.fullmatch, words))
    for host in hosts:
        if re.search(r"\d", host):
            return host
    # A plain word is a host only beside a word for the log: alpha/dmesg.txt, but not notes.txt.
    if len(words) != 1 or not hosts or not re.search(_LOG_KIND, "/".join(parts).lower()):
        return None
    # In dmesg-broken.txt it is as likely a remark.
    is_remark = _word_in(parts[0]) and not f"{parts[0]}.".startswith(f"{hosts[0]}.")
    return None if is_remark else hosts[0]


_PLAIN_HOST = re.compile(r"[a-z]+[a-z0-9]*(?:-[a-z0-9]+)*\d|\d+(?:\.\d+){3}")
_TEMPORARY_OR_DATED = re.compile(
    r"te?mp|(?:py)?test|scratch|.*(?<!\d)20\d\d-\d\d"
    r"|(?:.*-)?(?:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t"
    r"|t?ember|ober)?|day|week|v|exp|user|downloads?|results?|files?|bundle|support)[-\d]+$"
)


def node_from_folder(path: PurePath) -> str | None:
    """The folder that a machine's log lies in, if its name could be little else than a host's."""
    folder = path.parent
    while folder.name in ("var", "log", "logs"):
        folder = folder.parent
    name = folder.name
    if folder.parent.name in ("home", "Users") or _TEMPORARY_OR_DATED.match(name):
        return None
    return name if _PLAIN_HOST.fullmatch(name) and node_from_path(name) == name else None


def _word_in(part: str) -> str | None:
    name, dropped = DATE_IN_NAME.sub("", part), 1
    while dropped:
        name, dropped = _FILLER_AT_EDGE.subn("", name)
    return name if _WORD.fullmatch(name) and not _NOT_A_HOST.fullmatch(name) else None
