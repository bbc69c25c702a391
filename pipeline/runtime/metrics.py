"""A pipeline's Prometheus metrics.

They are plain counts, turned into metric families only when scraped: a request updates three
histograms for each stage, and prometheus_client's own would search their buckets one by one.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from stageline.pipeline.core.plan import StagePlan
from stageline.pipeline.core.topology import sources_of
from stageline.pipeline.runtime.request import Request, Spent
from stageline.pipeline.stages.stage import MODES, PHASES

# From 10 µs to 60 s, each at most 1.4 times the one before.
BOUNDS = [
    float(f"{step}e{decade}")
    for decade in range(-5, 2)
    for step in (1, 1.4, 1.8, 2.5, 3.3, 4.5, 6, 8)
][:-1]
STATUSES = ("ok", "error", "rejected", "cancelled")


class Gauges(NamedTuple):
    """The state of a pipeline at the moment of a scrape."""

    in_flight: int
    queued: Sequence[int]  # by stage
    workers: Sequence[int]
    state_bytes: Sequence[int]
    sequences: int


class Histogram:
    """Counts of durations, by the first of `BOUNDS` that they do not exceed."""

    def __init__(self) -> None:
        self._counts = [0] * (len(BOUNDS) + 1)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(BOUNDS, seconds)] += 1
        self.sum += seconds

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> HistogramMetricFamily:
        bounds = [*map(str, BOUNDS), "+Inf"]
        buckets = zip(bounds, accumulate(self._counts.copy()), strict=True)
        family.add_metric(labels, list(buckets), self.sum)
        return family


class StageMetrics:
    """The counts of one stage."""

    def __init__(self, plan: StagePlan) -> None:
        self.phases = {device: [Histogram() for _ in PHASES] for device in plan.devices}
        self.runs: dict[str, int] = dict.fromkeys(MODES, 0)
        self.restarts = 0
        self._by_replica = [self.phases[str(replica.device)] for replica in plan.replicas]

    def count_restart(self) -> None:
        self.restarts += 1

    def observe(self, spent: Spent, ready: float) -> None:
        wait, compute, copy = self._by_replica[spent.replica]
        wait.observe(max(0.0, spent.started - ready))
        compute.observe(spent.compute)
        copy.observe(spent.copy)


class Metrics(Collector):
    """All counts of a pipeline. Scrapes take no lock, so they answer whatever happens."""

    def __init__(self, plans: Sequence[StagePlan], gauges: Callable[[], Gauges]) -> None:
        self._names, self._gauges = [plan.name for plan in plans], gauges
        self.stages = [StageMetrics(plan) for plan in plans]
        self._sources = sources_of(plans)
        self.request = Histogram()
        self.admission = Histogram()
        self.requests = dict.fromkeys(STATUSES, 0)
        self.tokens = {"prompt": 0, "generated": 0}
        self.first_token, self.next_token = Histogram(), Histogram()

    def answered(self, request: Request, status: str, now: float) -> None:
        self.requests[status] += 1
        self.spent(request)
        if status == "ok":
            self.request.observe(now - request.arrived)

    def spent(self, request: Request) -> None:
        """A request waits for a stage from the moment when its last input is made."""
        for stage, spent in request.spent.items():
            ready = request.accepted
            for source in self._sources[stage]:
                ready = max(ready, request.spent.get(source, spent).ended)
            self.stages[stage].observe(spent, ready)

    def seconds(self, phase: str) -> float:
        """In all stages together."""
        by_device = (each for stage in self.stages for each in stage.phases.values())
        return sum(histograms[PHASES.index(phase)].sum for histograms in by_device)

    def text(self) -> str:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry).decode()

    def collect(self) -> Iterator[Metric]:
        gauges = self._gauges()
        yield from self._collect_stages(gauges)
        yield self.request.add_to(
            HistogramMetricFamily(
                "stageline_request_seconds", "Time from arrival to result of successful requests."
            )
        )
        yield self.admission.add_to(
            HistogramMetricFamily("stageline_admission_seconds", "Time spent waiting to enter.")
        )
        requests = CounterMetricFamily(
            "stageline_requests", "Requests by how they ended.", labels=["status"]
        )
        for status, count in self.requests.items():
            requests.add_metric([status], count)
        yield requests
        yield GaugeMetricFamily(
            "stageline_requests_in_flight", "Accepted and not yet answered.", gauges.in_flight
        )
        yield from self._collect_sequences(gauges)

    def _collect_sequences(self, gauges: Gauges) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "stageline_sequences", "Open sequences, or answers under way.", gauges.sequences
        )
        held = GaugeMetricFamily(
            "stageline_state_bytes", "State that a stage's workers hold.", labels=["stage"]
        )
        for name, size in zip(self._names, gauges.state_bytes, strict=True):
            held.add_metric([name], size)
        yield held
        tokens = CounterMetricFamily(
            "stageline_tokens", "Tokens that were computed, replays aside.", labels=["kind"]
        )
        for kind, count in self.tokens.items():
            tokens.add_metric([kind], count)
        yield tokens
        yield self.first_token.add_to(
            HistogramMetricFamily(
                "stageline_first_token_seconds", "Time from arrival to an answer's first token."
            )
        )
        yield self.next_token.add_to(
            HistogramMetricFamily("stageline_token_seconds", "Time between an answer's tokens.")
        )

    def _collect_stages(self, gauges: Gauges) -> list[Metric]:
        seconds = HistogramMetricFamily(
            "stageline_stage_seconds",
            "Time that a request spent in each phase of a stage.",
            labels=["stage", "device", "phase"],
        )
        depth = GaugeMetricFamily(
            "stageline_queue_depth", "Requests or batches waiting before a stage.", labels=["stage"]
        )
        runs = CounterMetricFamily(
            "stageline_stage_runs", "Successful runs of a stage.", labels=["stage", "mode"]
        )
        restarts = CounterMetricFamily(
            "stageline_worker_restarts", "Workers restarted after a failure.", labels=["stage"]
        )
        workers = GaugeMetricFamily(
            "stageline_workers_ready", "Workers that have loaded their stage.", labels=["stage"]
        )
        for i, (name, stage) in enumerate(zip(self._names, self.stages, strict=True)):
            for device, histograms in stage.phases.items():
                for phase, histogram in zip(PHASES, histograms, strict=True):
                    histogram.add_to(seconds, name, device, phase)
            depth.add_metric([name], gauges.queued[i])
            for mode, count in stage.runs.items():
                runs.add_metric([name, mode], count)
            restarts.add_metric([name], stage.restarts)
            workers.add_metric([name], gauges.workers[i])
        return [seconds, depth, runs, restarts, workers]
