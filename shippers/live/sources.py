"""Builds the sources that the configuration asks for."""

import resource
import uuid
from contextlib import suppress
from pathlib import Path

from gpusleuth.schemas.discovery import modules_in
from gpusleuth.shippers.live import samplers
from gpusleuth.shippers.live.dump_files import DumpFiles, SavedDump
from gpusleuth.shippers.live.followed_file import FollowedFile, Inode, SavedLog
from gpusleuth.shippers.live.journal import Journal, SavedJournal
from gpusleuth.shippers.live.kernel_log import KernelLog, SavedKernelLog
from gpusleuth.shippers.live.log_files import LogFiles
from gpusleuth.shippers.live.patterns import Pattern
from gpusleuth.shippers.live.ranks.scoped import ScopedFinder
from gpusleuth.shippers.live.ranks.source import Ranks
from gpusleuth.shippers.live.source import Source
from gpusleuth.shippers.live.state import Positions
from gpusleuth.shippers.live.workloads import Scope, Workloads
from gpusleuth.shippers.settings import ShipSettings


def read_boot_id() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def _patterns(texts: list[str]) -> list[Pattern]:
    patterns: list[Pattern] = []
    for text in dict.fromkeys(texts):
        patterns.append(Pattern(text, patterns))
    return patterns


def _job_sources(settings: ShipSettings, state: Positions, scope: Scope | None) -> list[Source]:
    with suppress(ValueError, OSError):  # the usual 1,024 is fewer than one job's logs
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    machine = [entry.path for entry in settings.logs if entry.machine]
    logs = _patterns(machine + [entry.path for entry in settings.logs])
    dumps = _patterns(settings.dumps)
    job_patterns = [pattern for pattern in logs if pattern.text not in machine] + dumps
    # Pooled, so that a file keeps its position when the pattern that matches it is edited.
    files = [file for saved in state.restored("logs", list[SavedLog]) for file in saved]
    sent = [dump for saved in state.restored("dumps", list[SavedDump]) for dump in saved]
    # Apart, so that a job's link to the machine's log cannot take it away from its follower.
    claims: dict[bool, dict[Inode, FollowedFile]] = {True: {}, False: {}}
    sources: list[Source] = [
        LogFiles(
            pattern,
            files,
            node=settings.node,
            machine=pattern.text in machine,
            job_patterns=job_patterns,
            claims=claims[pattern.text in machine],
        )
        for pattern in logs
    ]
    sources += [
        DumpFiles(each, sent, node=settings.node, job_patterns=job_patterns) for each in dumps
    ]
    ranks = None
    if settings.ranks:
        finder = ScopedFinder(scope, settings.node) if scope else None
        ranks = Ranks(node=settings.node, job_patterns=job_patterns, finder=finder)
    workloads = Workloads(
        settings.node, job_patterns, ranks.identities if ranks else dict, scope=scope
    )
    if scope:
        workloads.current()  # so that every source's first read has the scope's processes
    sources += [ranks] if ranks else []
    for sampler in modules_in(samplers):
        sources += sampler.sources(settings, workloads)
    return sources


def build_sources(
    settings: ShipSettings, state: Positions, scope: Scope | None = None
) -> list[Source]:
    sources = _job_sources(settings, state, scope)
    # With no way to tell boots apart, no position of an earlier start can be trusted.
    node, boot_id = settings.node, read_boot_id() or str(uuid.uuid4())
    kernel = None
    if settings.kernel_log:
        kernel = KernelLog(state.restored("kernel_log", SavedKernelLog), node=node, boot_id=boot_id)
        sources.append(kernel)
    if settings.journal:
        sources.append(
            Journal(
                state.restored("journal", SavedJournal),
                node=node,
                boot_id=boot_id,
                kernel_is_read=lambda: kernel is not None and kernel.is_open,
            )
        )
    return sources
