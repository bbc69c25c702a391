"""A pipeline's Prometheus metrics.

They are plain counts, turned into metric families only when scraped: a request updates three
histograms for each stage, and prometheus_client's own would search their buckets one by one.
"""

import copy
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple, Self

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from stageline.pipeline.core.plan import Plan
from stageline.pipeline.core.topology import sources_of
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.stages.stage import MODES, PHASES

# From 10 µs to 60 s, each at most 1.4 times the one before.
BOUNDS = [
    float(f"{step}e{decade}")
    for decade in range(-5, 2)
    for step in (1, 1.4, 1.8, 2.5, 3.3, 4.5, 6, 8)
][:-1]
STATUSES = ("ok", "error", "rejected", "cancelled", "dropped")
ROWS = [float(2**power) for power in range(17)]


class Gauges(NamedTuple):
    """The state of a pipeline at the moment of a scrape."""

    in_flight: int
    queued: Counter[str]  # by the stage's name
    workers: Counter[str]
    state_bytes: Counter[str]
    sequences: int


class Histogram:
    """Counts of values, by the first of the bounds that they do not exceed."""

    def __init__(self, bounds: list[float] = BOUNDS) -> None:
        self._bounds, self._counts = bounds, [0] * (len(bounds) + 1)
        self.sum = 0.0

    @property
    def count(self) -> int:
        return sum(self._counts)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> HistogramMetricFamily:
        bounds = [*map(str, self._bounds), "+Inf"]
        buckets = zip(bounds, accumulate(self._counts.copy()), strict=True)
        family.add_metric(labels, list(buckets), self.sum)
        return family


class StageMetrics:
    """The counts of one stage."""

    def __init__(self) -> None:
        self.phases = defaultdict[str, list[Histogram]](lambda: [Histogram() for _ in PHASES])
        self.runs: dict[str, int] = dict.fromkeys(MODES, 0)
        self.restarts = 0
        self.rows = Histogram(ROWS)
        self.shared = 0.0  # of its phases' seconds, those that a batch has counted more than once

    def count_restart(self) -> None:
        self.restarts += 1


class Metrics:
    """All counts of a pipeline. Scrapes take no lock, so they answer whatever happens."""

    def __init__(self, plan: Plan) -> None:
        self._count_stages(plan, {})
        self.request = Histogram()
        self.admission = Histogram()
        self.requests = dict.fromkeys(STATUSES, 0)
        self.tokens = {"prompt": 0, "generated": 0}
        self.first_token, self.next_token = Histogram(), Histogram()
        self.reloads = {"ok": 0, "error": 0}

    def continued(self, plan: Plan) -> Self:
        """For another Plan. It shares the pipeline's counts, and those of stages with one name."""
        other = copy.copy(self)
        other._count_stages(plan, dict(zip(self._names, self.stages, strict=True)))
        return other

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
                if (ended := request.spent.get(source, spent).ended) > ready:
                    ready = ended
            wait, compute, copying = self._phases[stage][spent.replica]
            wait.observe(spent.started - ready if spent.started > ready else 0.0)
            compute.observe(spent.compute)
            copying.observe(spent.copy)

    def seconds(self, phase: str) -> float:
        """In all stages together."""
        by_device = (each for stage in self.stages for each in stage.phases.copy().values())
        return sum(histograms[PHASES.index(phase)].sum for histograms in by_device)

    def collect(self, gauges: Gauges) -> Iterator[Metric]:
        for family in self._collect(gauges):
            for sample in family.samples:
                sample.labels["pipeline"] = self._pipeline
            yield family

    def _count_stages(self, plan: Plan, known: dict[str, StageMetrics]) -> None:
        self._pipeline, self._names = plan.name, [stage.name for stage in plan.stages]
        self.stages = [known.get(name) or StageMetrics() for name in self._names]
        self._sources = sources_of(plan.stages)
        self._phases = [
            [counts.phases[str(replica.device)] for replica in stage.replicas]
            for counts, stage in zip(self.stages, plan.stages, strict=True)
        ]

    def _collect(self, gauges: Gauges) -> Iterator[Metric]:
        yield from self._collect_stages(gauges)
        yield self.request.add_to(
            HistogramMetricFamily(
                "stageline_request_seconds", "Time from arrival to result of successful requests."
            )
        )
        yield self.admission.add_to(
            HistogramMetricFamily("stageline_admission_seconds", "Time spent waiting to enter.")
        )
        yield _counter("stageline_requests", "Requests by how they ended.", "status", self.requests)
        yield _counter("stageline_reloads", "Reloads by how they ended.", "status", self.reloads)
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
        for name in self._names:
            held.add_metric([name], gauges.state_bytes[name])
        yield held
        yield _counter(
            "stageline_tokens", "Tokens that were computed, replays aside.", "kind", self.tokens
        )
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
        rows = HistogramMetricFamily(
            "stageline_batch_rows", "Rows in each batch that a stage has run.", labels=["stage"]
        )
        for name, stage in zip(self._names, self.stages, strict=True):
            stage.rows.add_to(rows, name)
            for device, histograms in stage.phases.copy().items():
                for phase, histogram in zip(PHASES, histograms, strict=True):
                    histogram.add_to(seconds, name, device, phase)
            depth.add_metric([name], gauges.queued[name])
            for mode, count in stage.runs.items():
                runs.add_metric([name, mode], count)
            restarts.add_metric([name], stage.restarts)
            workers.add_metric([name], gauges.workers[name])
        return [seconds, depth, runs, restarts, workers, rows]


class _Joined(Collector):
    """The families of several pipelines, of which a scrape may have each only once."""

    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        joined: dict[str, Metric] = {}
        for family in self._collect():
            if joined.setdefault(family.name, family) is not family:
                joined[family.name].samples += family.samples
        return joined.values()


def registry_of(collect: Callable[[], Iterable[Metric]]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Joined(collect))
    return registry


def as_text(collect: Callable[[], Iterable[Metric]]) -> str:
    return generate_latest(registry_of(collect)).decode()


def _counter(name: str, about: str, label: str, counts: dict[str, int]) -> Metric:
    family = CounterMetricFamily(name, about, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
