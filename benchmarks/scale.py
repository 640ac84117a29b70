#!/usr/bin/env python3
"""Whether one worker on one core keeps up with a fleet, at a linear cost and in steady memory.

By default 400 and then 4,096 simulated GPUs tick in real time. `--soak HOURS` instead sends that
much event time as fast as the worker takes it. Prints one JSON object last.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["POLARS_MAX_THREADS"] = "1"

from benchmarks.fleet import Fleet
from benchmarks.worker_rig import Worker, broker_in, simulate

MOST_MB = 1536
MOST_LAG_S = 10
_SOAK_TURN_S = 30
_SOAK_TURNS_AHEAD = 10


def live(worker: Worker, gpus: int, warm_up_s: int, seconds: int) -> dict[str, Any]:
    fleet = Fleet(gpus)
    worker.send(simulate(fleet, warm_up_s)[0])
    sent, events = simulate(fleet, seconds)
    nodes = len(sent) // seconds
    worker.catch_up()
    began, began_s, lag_s = time.monotonic(), worker.cpu_s(), 0.0
    for second in range(seconds):
        worker.send(sent[second * nodes : (second + 1) * nodes])
        lag_s = max(lag_s, worker.lag() / nodes)
        time.sleep(max(began + second + 1 - time.monotonic(), 0))
    took_s = time.monotonic() - began
    worker.catch_up()
    disk = "SELECT sum(bytes_on_disk) / sum(rows) AS n FROM system.parts WHERE active"
    return {
        "gpus": gpus,
        "events_a_second": round(events / took_s),
        "cores": round((worker.cpu_s() - began_s) / seconds, 3),
        "most_lag_s": round(lag_s, 1),
        "peak_mb": worker.megabytes("VmHWM"),
        "avro_bytes_an_event": round(sum(len(value) for _, value, _ in sent) / events),
        "stored_bytes_an_event": round(worker.query(disk)[0]["n"], 1),
        "kept_up": lag_s <= MOST_LAG_S and took_s < 1.05 * seconds,
    }


def soak(worker: Worker, gpus: int, hours: float, tick_s: int) -> dict[str, Any]:
    fleet, began_s = Fleet(gpus, tick_s=tick_s), worker.cpu_s()
    turn_s = _SOAK_TURN_S // tick_s * tick_s
    sizes, events = [], 0
    for _ in range(round(hours * 3600 / turn_s)):
        sent, count = simulate(fleet, turn_s)
        worker.send(sent)
        while worker.lag() > _SOAK_TURNS_AHEAD * len(sent):
            time.sleep(0.5)
        events += count
        sizes.append(worker.megabytes())
        print(len(sizes) * turn_s, "s:", sizes[-1], "MB", file=sys.stderr, flush=True)
    worker.catch_up()
    count = len(sizes)
    sixths = [median(sizes[count * n // 6 : count * (n + 1) // 6]) for n in range(6)]
    peak_mb = worker.megabytes("VmHWM")
    alarms = worker.query("SELECT pattern, summary FROM verdicts WHERE severity != 'info'")
    return {
        **{"gpus": gpus, "hours": hours, "tick_s": tick_s, "events": events, "alarms": alarms},
        "cores": round((worker.cpu_s() - began_s) / (count * turn_s), 3),
        "lost_messages": worker.lost(),
        "mb_by_sixth": sixths,
        "peak_mb": peak_mb,
        "targets_met": peak_mb <= MOST_MB and sixths[-1] <= 1.05 * max(sixths[:2]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="400 GPUs for 10 s")
    parser.add_argument("--soak", type=float, metavar="HOURS")
    parser.add_argument("--tick", type=int, default=1, metavar="SECONDS", help="of the soak")
    parser.add_argument("--gpus", type=int, default=4096, help="of the soak")
    parser.add_argument("--embedded", action="store_true", help="with chDB inside the worker")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, broker_in(Path(name)) as brokers:
        runs = []
        for gpus in [options.gpus] if options.soak else [400] if options.quick else [400, 4096]:
            apart, for_hours = not options.embedded, bool(options.soak)
            with Worker(brokers, Path(name), apart=apart, for_hours=for_hours) as worker:
                if options.soak:
                    summary = soak(worker, gpus, options.soak, options.tick)
                    print(json.dumps(summary))
                    return 1 if summary["alarms"] or summary["lost_messages"] else 0
                runs.append(live(worker, gpus, *((2, 10) if options.quick else (70, 60))))
    per_gpu = [run["cores"] / run["gpus"] for run in runs]
    is_met = all(run["kept_up"] and run["peak_mb"] <= MOST_MB for run in runs)
    summary = {"runs": runs, "cost_a_gpu_against_400": round(per_gpu[-1] / per_gpu[0], 2)}
    print(json.dumps(summary | {"targets_met": is_met and per_gpu[-1] <= 1.1 * per_gpu[0]}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
