"""Books what a worker reports: to its requests, the metrics and the forecast."""

import time

from stageline.pipeline.core.topology import Topology
from stageline.pipeline.runtime.batch import SlotBatch
from stageline.pipeline.runtime.forecast import RunTimes
from stageline.pipeline.runtime.metrics import StageMetrics
from stageline.pipeline.runtime.request import Spent
from stageline.pipeline.worker.protocol import PASSED, Joined, Report


class WorkerAccount:
    """What the front knows of one worker, for as long as that is attached."""

    def __init__(
        self, topology: Topology, stage: int, replica: int, counts: StageMetrics, times: RunTimes
    ) -> None:
        self.free_since = 0.0  # when its last run ended
        self.held = 0  # bytes of state
        self._stage, self._replica, self._counts, self._times = stage, replica, counts, times
        self._is_remote, self._sources = topology.nodes[stage].remote, topology.sources[stage]

    def book(self, batch: SlotBatch, report: Report) -> None:
        serial, outcome, by_its_clock, compute, copy, _, _, held, _ = report
        stage, started = self._stage, by_its_clock
        if self._is_remote:
            # By our clock. What no other request hid of the way there and back counts as copying.
            now, ready = time.monotonic(), batch.ready_since(serial, self._sources)
            copy = max(copy, now - max(ready, self.free_since) - compute)
            started = now - compute - copy
        self.free_since = ended = started + compute + copy
        if outcome == "done":
            return
        batch.ended[stage] = ended
        for piece in batch.pieces:
            spent = piece.request.spent
            if before := spent.get(stage):
                before.compute += compute
                before.copy += copy
            else:
                spent[stage] = Spent(self._replica, started, ended, compute, copy)
        if outcome in PASSED:
            self.held = held
        if outcome == "joined":
            self._book_batches(batch, report, started - by_its_clock)
            return
        if batch.pieces[0].request.on_run:
            batch.announce(stage, self._replica, report._replace(started=started, copy=copy))
        if outcome in (runs := self._counts.runs):
            runs[outcome] += 1
            self._times.own.append(compute + copy)
            if batch.rules:
                self._counts.rows.observe(sum(piece.extent.rows for piece in batch.pieces))

    def book_progress(self, batch: SlotBatch | None, report: Report) -> None:
        """For runs that have finished no request. `batch` has one that was in them."""
        self.free_since = now = time.monotonic()
        self._book_batches(batch, report, now - report.started if self._is_remote else 0)

    def _book_batches(self, batch: SlotBatch | None, report: Report, clock_offset: float) -> None:
        counts = self._counts
        counts.shared += report.compute
        for mode, started, compute, copy, rows, requests in Joined.read(report):
            if batch:
                run = Report(0, mode, started + clock_offset, compute, copy)
                batch.announce(self._stage, self._replica, run)
            counts.runs[mode] += 1
            self._times.own.append(compute + copy)
            self._times.shares.append((compute + copy) / requests)
            counts.rows.observe(rows)
            counts.shared -= compute
