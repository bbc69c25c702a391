"""Books the runs that workers report: to their requests, the metrics and the forecast."""

from stageline.pipeline.runtime.batch import SlotBatch
from stageline.pipeline.runtime.forecast import Forecast
from stageline.pipeline.runtime.metrics import Metrics
from stageline.pipeline.worker.protocol import Joined, Report


class RunCounter:
    """The account of one instance's runs."""

    def __init__(self, metrics: Metrics, forecast: Forecast) -> None:
        self._stages, self._forecast = metrics.stages, forecast

    def count(
        self, stage: int, replica: int, batch: SlotBatch, report: Report, theirs: Report
    ) -> None:
        """`report` goes by our clock, and `theirs` is the same by the worker's."""
        batch.charge(stage, replica, report)
        if (outcome := report.outcome) == "joined":
            self._count_batches(stage, replica, batch, report, theirs)
            return
        batch.announce(stage, replica, report)
        if outcome in (counts := self._stages[stage]).runs:
            counts.runs[outcome] += 1
            self._forecast.observe(stage, report.compute + report.copy)
            if batch.rules:
                counts.rows.observe(sum(piece.extent.rows for piece in batch.pieces))

    def _count_batches(
        self, stage: int, replica: int, batch: SlotBatch, report: Report, theirs: Report
    ) -> None:
        counts = self._stages[stage]
        counts.shared += report.compute
        for mode, started, compute, copy, rows, requests in Joined.read(report):
            started += report.started - theirs.started
            batch.announce(stage, replica, Report(0, mode, started, compute, copy))
            counts.runs[mode] += 1
            self._forecast.observe_batch(stage, compute + copy, requests)
            counts.rows.observe(rows)
            counts.shared -= compute
