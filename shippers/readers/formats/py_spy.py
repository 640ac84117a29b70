"""The output of `py-spy dump`, as text or JSON, of any number of processes and hosts."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath

import msgspec

from gpusleuth.schemas.batch import Block, Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.errors import UserError
from gpusleuth.shippers.framing.stamps import (
    DATE_TIME,
    MONTH_DAY_TIME,
    ZONE,
    iso_stamp,
    named_month_stamp,
)
from gpusleuth.shippers.framing.text import shorten
from gpusleuth.shippers.node_names import node_from_path
from gpusleuth.shippers.readers.file import SavedFile
from gpusleuth.shippers.readers.interface import Format

_JSON = Format("py-spy-json", "job")
_MAX_JSON_CHARS = 64 << 20
_MOST_FRAMES = 200
_MOST_PREFIXES = 20_000
_ROWS_A_CHUNK = 500

_PREFIX = re.compile(r" *\d{1,7}:(?: |$)|(?P<host>(?!Error|Locals|Arguments)[\w.-]{1,63}):(?: |$)")
_PROCESS = re.compile(r"Process (\d{1,9}): (.*)")
_THREAD = re.compile(r'Thread (0x[0-9A-Fa-f]{1,15}|\d{1,18})(?: \(([\w+]+)\))?(?:: "(.*)")?')
_FRAME = re.compile(r"(?: {2,5}|\t)(\S.* \([^()]+\))")
_OWN_LINE = re.compile(r"Python v\d|Parent Process |\s|Error: |$")
_LOCAL_RANK = re.compile(r"--local[-_]rank[= ](\d{1,4})\b")
# What people echo above each dump.
_BANNER_HOST = re.compile(
    r"\b(?:host(?:name)?|node|pod)(?:[=:] ?| )([\w.-]+)"
    r"|^(?:[#=*-]+ *)?([\w.-]+)(?: *[#=*:-]+| .*)?$"
)
_BANNER_RANK = re.compile(r"(?i)\b(local[ _])?rank[ =:_]{0,2}(\d{1,6})\b")
_DATE = re.compile(rf"{MONTH_DAY_TIME}(?: \S+)? (?P<year>20\d\d)\b")
_ISO = re.compile(rf"{DATE_TIME.replace('T', '[T ]')}{ZONE}?")
_OWN_WORDS = re.compile(
    r"(?i)py[-_]?spy|(?<![a-z])(?:stacks?|dumps?|traces?|native|pid[-_]?\d+)(?![a-z])"
)


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int = 0


class _Thread(msgspec.Struct):
    pid: int
    frames: list[_Frame]
    thread_name: str | None = None
    active: bool | None = None
    os_thread_id: int | None = None


def _split(line: str) -> tuple[str, str | None, str]:
    """pdsh's or srun's prefix, the host in it, and the rest."""
    prefix = _PREFIX.match(line)
    return (prefix[0].strip(), prefix["host"], line[prefix.end() :]) if prefix else ("", None, line)


def _banner(text: str) -> Row:
    if date := _DATE.search(text):
        known = named_month_stamp(date, date["year"])
    else:
        known = iso_stamp(iso[0].replace(" ", "T")) if (iso := _ISO.search(text)) else {}
    for local, number in _BANNER_RANK.findall(text):
        known["local_rank" if local else "rank"] = int(number)
    host = _BANNER_HOST.search(text)
    if host and not text.startswith("Error") and (node := node_from_path(host[1] or host[2])):
        known["node"] = node
    return known


class _Dump:
    """The lines that share a prefix."""

    def __init__(self, host: str | None) -> None:
        self._host = {"node": host} if host else {}
        self._banner: Row = {}
        self._process: Row = {}
        self._thread: Row | None = None
        self._frames: list[str] = []

    def take(self, text: str, number: int, common: Row) -> Iterator[Row]:
        if self._thread is not None and (frame := _FRAME.fullmatch(text)):
            self._thread.setdefault("line", number)
            if len(self._frames) >= _MOST_FRAMES:
                del self._frames[_MOST_FRAMES // 2]
            self._frames.append(frame[1][:300])
        elif thread := _THREAD.fullmatch(text):
            yield from self.close()
            active = thread[2].startswith("active") if thread[2] else None
            tid = int(thread[1], 16 if "x" in thread[1] else 10)
            self._thread = {"tid": tid, "thread": thread[3], "active": active, "position": number}
        elif process := _PROCESS.fullmatch(text):
            yield from self.close()
            self._process = common | self._banner | self._host | {"pid": int(process[1])}
            if local := _LOCAL_RANK.search(process[2]):
                self._process["local_rank"] = int(local[1])
            for name in ("rank", "local_rank"):
                self._banner.pop(name, None)
        elif not _OWN_LINE.match(text):
            self._banner |= _banner(text[:300])

    @property
    def stamp(self) -> Row:
        return {name: self._banner[name] for name in ("clock", "time_ms") if name in self._banner}

    def close(self) -> Iterator[Row]:
        if self._thread is not None and self._frames:
            yield self._process | self._thread | {"frames": "\n".join(self._frames)}
        self._thread, self._frames = None, []


def _from_text(file: SavedFile) -> Iterator[Row]:
    dumps = {"": _Dump(None)}
    for number, line in file.numbered_lines():
        prefix, host, text = _split(shorten(line, 2000).rstrip())
        if host in ("host", "hostname", "node", "Host", "Node"):
            prefix, text = "", f"host {text}"
        if prefix not in dumps:
            if len(dumps) > _MOST_PREFIXES:
                raise UserError(f"more than {_MOST_PREFIXES:,} hosts or tasks")
            dumps[prefix] = _Dump(host)
        yield from dumps[prefix].take(text, number, dumps[""].stamp)
    for dump in dumps.values():
        yield from dump.close()


def json_stacks(dump: str) -> list[Row]:
    """The threads in the output of one `py-spy dump --json`."""
    try:
        threads = msgspec.json.decode(dump, type=list[_Thread])
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(str(error)) from error
    rows = []
    for thread in threads:
        frames = [f"{each.name} ({each.filename}:{each.line})"[:300] for each in thread.frames]
        del frames[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2]
        known = {"pid": thread.pid % (1 << 31), "thread": thread.thread_name}
        known["tid"] = thread.os_thread_id and thread.os_thread_id % (1 << 31)
        rows.append(known | {"active": thread.active, "frames": "\n".join(frames)})
    return rows


def _from_json(file: SavedFile) -> Iterator[Row]:
    """Each dump is an array, and a file may hold several, with other lines between."""
    pending: list[str] = []
    size = position = 0
    for number, line in file.numbered_lines():
        if pending or re.match(r"\[\s*(?:\{|$)", line):
            pending.append(line)
            if (size := size + len(line) + 1) > _MAX_JSON_CHARS:
                raise UserError(f"larger than {_MAX_JSON_CHARS >> 20} MiB")
        if not (pending and line.startswith(("[", "]")) and line.rstrip().endswith("]")):
            continue
        try:
            rows = json_stacks("\n".join(pending))
        except UserError as error:
            raise UserError(f"the dump that ends at line {number} is damaged: {error}") from error
        pending = []
        for row in rows:
            position += 1
            yield row | {"position": position}
    if pending:
        raise UserError("the last dump is cut off")


def recognise(file: SavedFile) -> Format | None:
    top = "\n".join(file.sample[:40])[:4000]
    if all(f'"{key}"' in top for key in ("thread_id", "owns_gil", "frames")):
        return _JSON
    if "Thread " not in top and "Process " not in top:
        return None
    texts = [_split(line.rstrip())[2] for line in file.sample]
    threads = sum(bool(_THREAD.fullmatch(text)) for text in texts)
    starts = threads + sum(bool(_PROCESS.fullmatch(text)) for text in texts)
    strays = len(texts) - starts - sum(bool(_OWN_LINE.match(text)) for text in texts)
    # A job's log may quote a dump, and is still a log.
    is_log = any(
        re.search(r"Traceback \(|NCCL [IW]|\bloss\b[ :=]+\d", t) for t in texts if t[:1] != " "
    )
    return Format("py-spy", "job") if threads and not is_log and strays <= 4 + starts else None


def _node_of(path: PurePath) -> str | None:
    for name in (path.name, path.parent.name):
        plain = _OWN_WORDS.sub("", re.sub(r"(?i)[-_.]?(?:local_?)?rank[-_]?\d+", "", name))
        # A long number after the host is a pid.
        if node := node_from_path(re.sub(r"(?<=\d)[-_.]+\d{4,}\b", "", plain)):
            return node
    return None


def _in_chunks(rows: Iterable[Row], shared: Row) -> Iterator[Chunk]:
    pending: list[Row] = []
    try:
        for row in rows:
            if len(pending) == _ROWS_A_CHUNK:
                yield [Block.of_rows("stacks", pending)]
                pending = []
            pending.append(shared | row)
    except UserError:
        yield [Block.of_rows("stacks", pending)]
        raise
    if not pending:
        raise UserError("py-spy's output holds no stack")
    yield [Block.of_rows("stacks", pending)]


def read(file: SavedFile, format: Format, shared: Row) -> Iterator[Chunk]:
    # A stack has no field for a pod, whose name is its host name.
    known = {name: value for name, value in shared.items() if name != "pod"}
    known["node"] = shared.get("pod") or _node_of(file.path)
    return _in_chunks(_from_json(file) if format == _JSON else _from_text(file), known)
