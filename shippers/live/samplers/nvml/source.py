"""gpu_samples, gpu_processes and device_events, from what the NVML worker says."""

import time
from collections import Counter
from pathlib import Path

from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live.samplers.nvml.child import Child
from gpusleuth.shippers.live.small_files import text
from gpusleuth.shippers.live.source import Source, Stamper
from gpusleuth.shippers.live.workloads import Workloads

SOURCE = "nvml"
EVERY_S = 0.9  # under the usual tick, so that its jitter skips no sample
HANG_S = 60.0
# Also the time that someone who ends the worker has for a GPU reset, which it would block.
RESTART_S = 60.0
_SAMPLES_A_COUNT = 15
_BEATS_A_HANG = 60
_PATIENCE_S = 8.0
# Without persistence mode, these start each GPU's firmware.
_SLOW_CALLS, _SLOW_FACTOR = ("nvmlInit", "nvmlDeviceGetHandleByIndex"), 3
_GONE = ("GPU is lost", "GPU requires reset")
_UNANSWERED_SAMPLES = 3

_MISMATCH = 18
# By nvmlReturn_t: the state, and how to mend it.
_REFUSALS = {
    4: ("missing", "this user may not open /dev/nvidia*; run as root, or give it the devices"),
    9: ("missing", "the NVIDIA driver is not loaded; load it, or set ship.gpus to false"),
    12: (
        "missing",
        "libnvidia-ml.so.1 is not found; install the NVIDIA driver, or in a container set"
        " NVIDIA_DRIVER_CAPABILITIES=utility",
    ),
    _MISMATCH: ("failing", "the NVIDIA library does not match the loaded driver; reboot"),
}


class Gpus(Source):
    def __init__(
        self,
        workloads: Workloads,
        every_s: float = EVERY_S,
        hang_s: float = HANG_S,
        restart_s: float = RESTART_S,
    ) -> None:
        super().__init__(SOURCE, workloads.node, subject=SOURCE)
        self._workloads = workloads
        self._every_s, self._hang_s, self._restart_s = every_s, hang_s, restart_s
        self._samples = Stamper("gpu_samples", SOURCE, self.node)
        self._processes = Stamper("gpu_processes", SOURCE, self.node)
        self._events = Stamper("device_events", SOURCE, self.node)
        self.child: Child | None = None
        self._due = self._counters_due = 0.0
        self._is_asked = self._is_hung = self._is_ready = self._is_closed = False
        self._unanswered: Counter[int] = Counter()
        self._holders: set[int] = set()
        self._description = ""

    def read(self) -> list[Chunk]:
        if not self._is_asked and not self._ask():
            return []
        assert self.child
        chunks, messages = [], self.child.messages(_PATIENCE_S)
        for message in messages:
            if "refused" in message:
                return self._refused(message["refused"], message["reason"])
            if "waiting" in message:
                chunks += self._waiting(message["waiting"], message["gpu"], message["seconds"])
            elif "xids" in message:
                xids = [x | {"kind": "xid", "text": _xid_text(x)} for x in message["xids"]]
                chunks += self._events.chunks(xids)
            else:
                chunks += self._sampled(message)
        if self.child.has_ended and not self._is_closed:
            self.health.only({SOURCE: f"its process {self._drop_child()}; it will start again"})
        elif not messages and not self._is_closed:
            self.health.only({SOURCE: f"its process, {self.child.pid}, is silent; is it stopped?"})
        return chunks

    def describe(self) -> str:
        return self._description

    def close(self) -> None:
        self._is_closed = True
        if child := self.child:
            child.kill()

    def _ask(self) -> bool:
        now = time.monotonic()
        if now < self._due or self._is_closed:
            return False
        if self.child is None:
            try:
                self.child = Child(self._hang_s / _BEATS_A_HANG)
            except OSError as error:
                self._due = now + self._restart_s
                self.health.only({SOURCE: f"its process does not start: {error}"})
                return False
        if with_counters := now >= self._counters_due:
            self._counters_due = now + self._every_s * _SAMPLES_A_COUNT
        self.child.ask(with_counters)
        self._due, self._is_asked = now + self._every_s, True
        return True

    def _drop_child(self) -> str:
        child, self.child = self.child, None
        self._due = time.monotonic() + self._restart_s
        self._is_asked = self._is_ready = self._is_hung = False
        self._description = ""
        return child.finish() if child else ""

    def _refused(self, code: int, reason: str) -> list[Chunk]:
        self._drop_child()
        otherwise = ("failing", f"NVML does not start: {reason}; see what `nvidia-smi` says")
        state, problem = _REFUSALS.get(code, otherwise)
        self.health.only({SOURCE: problem}, missing=SOURCE if state == "missing" else None)
        # Any other refusal may be this process's alone, or that of a machine with no GPU.
        if code != _MISMATCH:
            return []
        error = "Failed to initialize NVML: Driver/library version mismatch"
        if loaded := text(Path("/sys/module/nvidia"), "version"):
            error += f" (the loaded driver is {loaded})"
        return self._samples.chunks([{"vendor": "nvidia", "error": error}])

    def _waiting(self, call: str, gpu: Row, seconds: float) -> list[Chunk]:
        self.health.only({SOURCE: f"the driver is slow to answer {call}"})
        if self._is_hung or seconds < self._hang_s * (_SLOW_FACTOR if call in _SLOW_CALLS else 1):
            return []
        self._is_hung, self._is_ready = True, False
        which = f" for GPU {gpu.get('pci', gpu['gpu_index'])}" if gpu else ""
        said = f"{call}{which} has not returned in {seconds:.0f} s"
        event = {"kind": "driver_hang", "name": call, "failed": True, "text": said}
        return self._events.chunks([gpu | event])

    def _sampled(self, message: Row) -> list[Chunk]:
        self._is_asked = self._is_hung = False
        # A GPU that this process may not use has neither an address nor an error.
        samples = [each for each in message["samples"] if "pci" in each or each["error"]]
        shared = {"vendor": "nvidia", "driver_version": message["driver"]}
        chunks = self._samples.chunks([shared | each for each in self._credible(samples)])
        chunks += self._processes.chunks(self._with_jobs(message["processes"]))
        self._describe(samples, message)
        if not self._is_ready:
            self._is_ready = True
            said = f"driver {message['driver']} answers"
            chunks += self._events.chunks([{"kind": "driver_ready", "text": said}])
        return chunks

    def _credible(self, samples: list[Row]) -> list[Row]:
        """A vague error counts once it lasts, and only while another GPU answers.

        A container that has lost its access to the devices gets the same from all of them.
        """
        vague = [each for each in samples if each.get("error") not in (None, *_GONE)]
        indices = (each["gpu_index"] for each in vague)
        self._unanswered = Counter({index: self._unanswered[index] + 1 for index in indices})
        if not samples:
            problem = "the driver shows no GPU that this process may use; check `nvidia-smi -L`"
            self.health.only({SOURCE: problem}, missing=SOURCE)
        elif len(vague) == len(samples):
            problem = f"every GPU answers '{vague[0]['error']}'; see what `nvidia-smi` says"
            self.health.only({SOURCE: problem})
            return []
        else:
            self.health.only({})
        return [
            each
            for each in samples
            if not 0 < self._unanswered[each["gpu_index"]] < _UNANSWERED_SAMPLES
        ]

    def _with_jobs(self, processes: list[Row]) -> list[Row]:
        pids = {each["pid"] for each in processes}
        for pid in pids:
            self._workloads.notice(pid)
            if pid not in self._holders:
                self._workloads.look_again(pid)
        self._holders = pids
        known = self._workloads.current() if pids else {}
        return [
            each | workload.place | {"name": workload.name}
            if (workload := known.get(each["pid"]))
            else each | {"name": text(Path("/proc"), f"{each['pid']}/comm") or None}
            for each in processes
        ]

    def _describe(self, samples: list[Row], message: Row) -> None:
        models = Counter(each.get("model") or "unknown GPU" for each in samples)
        found = ", ".join(f"{count} x {model}" for model, count in models.items())
        events = "Xid events" if message["listening"] else "no Xid events"
        self._description = found and f"{found}; driver {message['driver']}; {events}"


def _xid_text(xid: Row) -> str:
    return f"NVML reports Xid {xid['code']} on GPU {xid['pci']}"
