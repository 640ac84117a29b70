"""metrics from an inference server's page, or gpu_samples from an exporter's."""

import time
from urllib.parse import urlsplit

from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live import web
from gpusleuth.shippers.live.samplers.scrape.owner import Owner
from gpusleuth.shippers.live.samplers.scrape.page import Page
from gpusleuth.shippers.live.source import Source, Stamper
from gpusleuth.shippers.live.workloads import Workloads
from gpusleuth.shippers.settings import ScrapeEntry

EVERY_S = 5.0
WITHIN_S = 3.0
_HEADERS = {"Accept": "text/plain; version=0.0.4"}
_UNKNOWN = (
    "it has no metric of dcgm-exporter, AMD's exporter, vLLM, SGLang, TGI or Triton; check the"
    " path, which is usually /metrics"
)
_UNTRUSTED = (
    "it reports GPUs, which can get the node drained; if it is the machine's own exporter, add"
    " `machine: true` to its entry"
)


class Scraper(Source):
    def __init__(
        self,
        entry: ScrapeEntry,
        workloads: Workloads,
        every_s: float = EVERY_S,
        within_s: float = WITHIN_S,
    ) -> None:
        name = entry.url.partition("?")[0]  # a query may hold a key
        super().__init__(name, workloads.node, subject=name)
        self._entry, self._owner = entry, Owner(workloads)
        self._every_s, self._within_s = every_s, within_s
        self._gpus = Stamper("gpu_samples", name, self.node)
        self._metrics = Stamper("metrics", name, self.node)
        self._due = 0.0
        self._has_left_out = False
        self._description = ""

    def read(self) -> list[Chunk]:
        if time.monotonic() < self._due:
            return []
        self._due, self._description = time.monotonic() + self._every_s, ""
        try:
            with web.get(self._entry.url, self._within_s, _HEADERS) as answer:
                page = Page(answer.body, with_gpus=self._entry.machine)
        except OSError as error:
            self._failed(error)
            return []
        gpus, metrics = page.gpus, page.metrics
        if not gpus and not metrics:
            is_untrusted = page.has_gpus and not self._entry.machine
            self.health.trouble(self.name, _UNTRUSTED if is_untrusted else _UNKNOWN)
            return []
        self.health.fine(self.name)
        if page.left_out and not self._has_left_out:
            self.health.lost(self.name, "each scrape has more series than are kept", page.left_out)
        self._has_left_out = bool(page.left_out)
        place = self._place(answer.local_port) if metrics else {}
        found = f"{len(metrics)} series of job {place['job']}" if metrics else f"{len(gpus)} GPUs"
        self._description = f"{', '.join(sorted(page.kinds))}: {found}"
        return self._gpus.chunks(gpus) + self._metrics.chunks([row | place for row in metrics])

    def describe(self) -> str:
        return self._description

    def _place(self, local_port: int | None) -> Row:
        if self._entry.job:
            return {"job": self._entry.job, "attempt": 0}
        if local_port:
            return self._owner.of(local_port) or {"job": f"{self.node}:{local_port}", "attempt": 0}
        return {"job": urlsplit(self.name).netloc, "attempt": 0}

    def _failed(self, error: OSError) -> None:
        if isinstance(error, ConnectionRefusedError):
            problem = "nothing listens there; start the server, or correct ship.scrape"
            self.health.trouble(self.name, problem, state="missing")
        elif isinstance(error, web.RefusedError) and error.status == 404:
            problem = f"{error}; check the path, and start SGLang with --enable-metrics"
            self.health.trouble(self.name, problem, state="missing")
        else:
            self.health.trouble(self.name, error.strerror or str(error))
