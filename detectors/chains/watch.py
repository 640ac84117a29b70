"""Judges a node's processes once for each second of its clock, and reports when a chain changes.

Rows count by their own times, so it makes no difference which batch brought them.
"""

from collections.abc import Iterator

from gpusleuth.detectors.chains import host, leaks, neighbours, own_calls
from gpusleuth.detectors.chains.callers import add_frame
from gpusleuth.detectors.chains.intake import Intake, file_rows
from gpusleuth.detectors.chains.state import WINDOW_MS, Chain, Link, Process, Watch
from gpusleuth.detectors.chains.thread import Thread, mark, threads_of
from gpusleuth.detectors.scan.prefixes import short_host
from gpusleuth.schemas.batch import BatchHeader
from gpusleuth.schemas.findings import Finding, Role, Stamp

# Sources are read apart, and one may be a tick behind another.
_LAG_MS = 1200
_OVER_AFTER_MS = 3000
_RETELL_MS = 30_000
_FORGET_MS = 90_000
_CLOCK_JUMP_MS, _MOST_CATCHING_UP_MS = 10_000, 600_000
# A baseline fills at once, and then moves slowly.
_BASELINE_TICKS, _BASELINE_STEP_MS = 8, 4000
# A node that has shown no sign of a chain for so many ticks only keeps its baselines up.
_CALM_AFTER_TICKS, _ONE_CALM_TICK_IN = 30, 15
_NOTABLE_BYTES = 1 << 20
_LEAK = "gpu_memory_leak"


def _finding(process: Process, chain: Chain, now_ms: int, is_over: bool = False) -> Finding:
    link, place = chain.link, chain.place
    return Finding(
        kind="chain",
        role=Role.CONTEXT,
        variant=f"{link.pattern} {chain.since_ms}",
        job=place.job,
        attempt=place.attempt,
        node=place.node and short_host(place.node),
        rank=place.rank,
        pid=process.pid,
        gpu_index=link.gpu_index,
        source="probes",
        position=chain.since_ms,
        text=link.cause,
        first=Stamp(chain.since_ms),
        last=Stamp(chain.seen_ms),
        details={
            "as_of": now_ms,
            "pattern": link.pattern,
            "is_over": is_over,
            "name": process.name,
            "tid": link.tid,
            "cause_source": link.source,
            "effect": link.effect,
            "frame": link.frame,
            "confidence": link.confidence,
            "cost": float(link.cost),
            "is_habit": link.is_habit,
        },
    )


def _link_of(thread: Thread, watch: Watch) -> Link | None:
    """The deepest cause: a thread with no CPU is slow in every call."""
    process = thread.process
    is_notable = process.notable_ms > thread.window.start_ms
    is_delayed = process.delayed_ms > thread.window.start_ms
    delay = host.delayed(thread) if is_delayed else None
    if delay and not delay.is_habit:
        return delay
    return (
        (is_notable and (own_calls.starting(thread) or own_calls.recapturing(thread)))
        or neighbours.sharing_gpu(thread)
        or (is_notable and (own_calls.allocating(thread) or own_calls.copying(thread)))
        or neighbours.starving(thread, watch.processes.values())
        or (is_delayed and host.retransmitting(thread))
        or delay
    ) or None


def _links(process: Process, watch: Watch, now_ms: int) -> dict[str, Link]:
    links = []
    is_notable = max(process.notable_ms, process.delayed_ms) > now_ms - WINDOW_MS
    has_signs = is_notable or process.samples or process.rival
    if process.calls and (has_signs or process.chains):
        links = [link for t in threads_of(process, now_ms) if (link := _link_of(t, watch))]
    has_risen = leaks.account(process, now_ms)
    if (has_risen or _LEAK in process.chains) and (leak := leaks.leaking(process, now_ms)):
        links.append(leak)
    return {link.pattern: link for link in sorted(links, key=lambda link: link.cost)}


def _worth(link: Link) -> tuple[bool, ...]:
    return not link.is_habit, link.confidence == "high", link.is_python, bool(link.frame)


def _changes(process: Process, links: dict[str, Link], now_ms: int) -> Iterator[Finding]:
    for pattern, link in links.items():
        add_frame(link, process, now_ms)
        if not (chain := process.chains.get(pattern)):
            chain = Chain(link, process.place, link.since_ms, now_ms, now_ms)
            process.chains[pattern] = chain
            yield _finding(process, chain, now_ms)
            continue
        chain.seen_ms = now_ms
        if not link.frame and link.tid == chain.link.tid:
            link.frame, link.is_python = chain.link.frame, chain.link.is_python
        if _worth(link) > _worth(chain.link) or now_ms - chain.told_ms >= _RETELL_MS:
            chain.link, chain.told_ms = link, now_ms
            yield _finding(process, chain, now_ms)
    for pattern, chain in list(process.chains.items()):
        if now_ms - chain.seen_ms >= _OVER_AFTER_MS:
            del process.chains[pattern]
            yield _finding(process, chain, now_ms, is_over=True)


def _last_words(process: Process, now_ms: int) -> Iterator[Finding]:
    for chain in process.chains.values():
        yield _finding(process, chain, now_ms, is_over=True)
    # It may have died of its leak, and that verdict outlasts the chain.
    if leak := process.chains.get(_LEAK):
        found = _finding(process, leak, now_ms)
        found.kind, found.variant = "leaked", ""
        yield found


def _age(process: Process, now_ms: int) -> None:
    """Moves what has left the window into the baseline, unless it is part of some trouble."""
    oldest_ms = now_ms - WINDOW_MS
    troubles = [s.time_ms for s in process.samples if s.is_loading and s.time_ms <= now_ms]
    for pattern, chain in process.chains.items():
        troubles += [chain.since_ms] * (pattern != _LEAK and not chain.link.is_habit)
    healthy_until_ms = min(troubles, default=now_ms)
    idle = []
    for key, series in process.calls.items():
        recent, past = series.recent, series.past
        while recent and recent[0].time_ms <= oldest_ms:
            tick = recent.pop(0)
            is_due = (
                len(past) < _BASELINE_TICKS or tick.time_ms - past[-1].time_ms >= _BASELINE_STEP_MS
            )
            if is_due and tick.time_ms <= healthy_until_ms:
                if process.delays:
                    mark(tick, series.tid, process)
                past.append(tick)
                del past[:-_BASELINE_TICKS]
        if now_ms - series.last_ms > _FORGET_MS and not troubles:
            idle.append(key)
    for key in idle:
        del process.calls[key]
    if process.delays:
        process.delays = [d for d in process.delays if d.time_ms > oldest_ms - d.interval_ms]
    if process.slow:
        process.slow = [call for call in process.slow if call.time_ms > oldest_ms - WINDOW_MS]
    if process.samples:
        since_ms = now_ms - neighbours.SAMPLES_LAST_MS
        process.samples = [sample for sample in process.samples if sample.time_ms > since_ms]
    since_ms = now_ms - neighbours.HOLD_LASTS_MS
    while process.holds and process.holds[0].time_ms <= since_ms:
        del process.holds[0]
    if process.rival and process.rival.hold.time_ms <= since_ms:
        process.rival = None


def _judge_second(watch: Watch, now_ms: int) -> Iterator[Finding]:
    neighbours.find_rivals(watch.processes.values(), now_ms)
    for process in list(watch.processes.values()):
        # NVML also lists processes that are not being watched. They count only as rivals.
        is_judged = process.place.job and (process.calls or process.holds or process.chains)
        if is_judged and ((links := _links(process, watch, now_ms)) or process.chains):
            yield from _changes(process, links, now_ms)
        _age(process, now_ms)
        if now_ms >= (process.ended_ms or process.last_ms + _FORGET_MS):
            del watch.processes[process.pid]
            yield from _last_words(process, now_ms)


def _check_clock(watch: Watch, header: BatchHeader) -> Iterator[Finding]:
    """After a clock is set back, no earlier row can be compared with a later one."""
    if 0 < header.watermark_ms < watch.judged_ms - _CLOCK_JUMP_MS:
        for process in watch.processes.values():
            yield from _last_words(process, watch.judged_ms)
        watch.processes.clear()
        watch.judged_ms = 0


def _advance(watch: Watch, header: BatchHeader) -> Iterator[Finding]:
    if not (processes := watch.processes.values()):
        watch.judged_ms = 0
        return
    until_ms = header.watermark_ms - _LAG_MS
    if header.final:
        until_ms = max(process.last_ms for process in processes) + 999
    judged_ms = watch.judged_ms or min(process.first_ms for process in processes) - 1
    first_ms = max(judged_ms, until_ms - _MOST_CATCHING_UP_MS) // 1000 * 1000 + 1000
    for now_ms in range(first_ms, until_ms + 1, 1000):
        watch.judged_ms = now_ms
        yield from _judge_second(watch, now_ms)


def _count_calm(watch: Watch, intake: Intake, batch: int) -> None:
    held = intake.held_bytes.get(batch, watch.held_bytes)
    has_grown = held > watch.held_bytes + _NOTABLE_BYTES
    if has_grown or held < 0.9 * watch.held_bytes:
        watch.held_bytes = held
    watch.calm_ticks = 0 if has_grown or batch in intake.with_signs else watch.calm_ticks + 1


def _file_rare_rows(watch: Watch, intake: Intake, batch: int) -> None:
    """Of a tick that is passed over. A thread's samples may never fall on one that is judged."""
    rows = intake.process_events(batch)
    if unheard := set(intake.sampled_threads.get(batch, ())).difference(watch.sampled_threads):
        watch.sampled_threads += sorted(unheard)
        rows += intake.sampled_calls(batch)
    if rows:
        file_rows(watch, rows)


def take_batch(watch: Watch, header: BatchHeader, intake: Intake, batch: int) -> list[Finding]:
    """Empty batches count too: a chain ends when its rows do."""
    found = list(_check_clock(watch, header)) if header.watermark_ms < watch.judged_ms else []
    was_calm = watch.calm_ticks > _CALM_AFTER_TICKS
    tick_ms, watch.ticked_ms = header.watermark_ms - watch.ticked_ms, header.watermark_ms
    _count_calm(watch, intake, batch)
    is_calm = watch.calm_ticks > _CALM_AFTER_TICKS and not header.final
    if is_calm and watch.calm_ticks % _ONE_CALM_TICK_IN:
        watch.unseen_ms += max(tick_ms, 0)
        _file_rare_rows(watch, intake, batch)
        return found
    watch.sampled_threads = intake.sampled_threads.get(batch, [])
    if was_calm and watch.judged_ms:
        watch.judged_ms = max(watch.judged_ms, header.watermark_ms - _LAG_MS - 1000)
    file_rows(watch, intake.all_rows(batch))
    found += _advance(watch, header)
    if any(process.chains for process in watch.processes.values()):
        watch.calm_ticks = 0
    return found
