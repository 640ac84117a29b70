"""`act` without Kafka, on a clock that the test moves."""

import time
from datetime import UTC, datetime

import msgspec

from gpusleuth.act.desk import Desk, World
from gpusleuth.act.memory import Memory
from gpusleuth.act.receivers import open_receiver
from gpusleuth.act.schedulers import open_scheduler
from gpusleuth.act.settings import ActSettings
from gpusleuth.schemas.verdict import Action, Culprit, Evidence, Verdict

SLURM = {"scheduler": "slurm", "dry_run": False}


def gpu_fault(node="gpu-017", **changes):
    known = {
        "id": f"fault-{node}",
        "pattern": "gpu_off_bus",
        "severity": "critical",
        "confidence": "high",
        "cluster": "default",
        "trusted": True,
        "updated_at": datetime.now(UTC),
        "summary": f"GPU 3 on {node} fell off the bus",
        "culprits": [Culprit(node, gpu_index=3)],
        "action": Action("drain_node", True, "Drain it.", f"scontrol update NodeName={node}"),
        "evidence": [Evidence(source="/dev/kmsg", text="NVRM: Xid (PCI:0000:3b:00): 79")],
    }
    return Verdict(**known | changes)


def hang(**changes):
    known = {"id": "job-41", "pattern": "nccl_hang", "job": "41", "owner": "ada", "trusted": False}
    known |= {"summary": "Rank 3 never arrived", "action": Action("restart", False, "Restart.")}
    return gpu_fault(**known | changes)


def broken_job(**changes):
    return gpu_fault(**{"id": "job-41", "job": "41", "caused_by": "fault-gpu-017"} | changes)


class Rig:
    def __init__(self, **settings):
        self.now_s = time.time()
        self.marked_wrong, self.audit, self._saved = set(), [], {}
        self.restart(**settings)

    def restart(self, **changes):
        """Only what was saved comes back."""
        self._given = getattr(self, "_given", {}) | changes
        settings = ActSettings(**self._given)
        self.memory = Memory(lambda: self.now_s)
        for (kind, key), value in self._saved.items():
            self.memory.restore(kind, key, msgspec.json.decode(value, type=kind | None))
        world = World(
            {name: open_receiver(name, each) for name, each in settings.receivers.items()},
            open_scheduler(settings.drain),
            self.marked_wrong.__contains__,
            lambda audit: self.audit.extend(audit.rows),
        )
        self.desk = Desk("default", settings, self.memory, world)

    def hear(self, *verdicts, then_s=15):
        for verdict in verdicts:
            self.desk.take(verdict)
        return self.run(then_s)

    def turn(self):
        self.desk.decide()
        unsaved, self.memory.unsaved = self.memory.unsaved, {}
        self._saved |= {key: msgspec.json.encode(record) for key, record in unsaved.items()}
        self.desk.launch(lambda work: work())

    def run(self, seconds):
        for _ in range(round(seconds * 4)):
            self.turn()
            while self.desk.is_busy:
                self.turn()
            self.now_s += 0.25
        return self

    def skip(self, hours):
        self.now_s += 3600 * hours
        return self.run(5)

    @property
    def now(self):
        return datetime.fromtimestamp(self.now_s, UTC)

    def audited(self, kind):
        return [(row["outcome"], row["detail"]) for row in self.audit if row["kind"] == kind]
