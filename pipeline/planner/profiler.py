"""Measures what each node of a model costs on a device, as it really runs there.

The model goes through the device a chunk at a time, so it never has to fit there whole. A fused
kernel is named after one of its nodes or tensors, each in its own way. So these are all renamed
`@index@` in the chunks, and a kernel is charged to the index in its name.
"""

import logging
import math
import re
import tempfile
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError
from stageline.pipeline.core.cache import cached
from stageline.pipeline.core.cores import any_cpu
from stageline.pipeline.core.ort import VERSION
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.graph.graph import display_name, name_of, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.model import Model, about
from stageline.pipeline.graph.split import cut_out, save_part
from stageline.pipeline.partition.costs import Speed
from stageline.pipeline.partition.places import EPILOGUES, Places, is_fused
from stageline.pipeline.planner.sample import ADVICE
from stageline.pipeline.probe import tasks
from stageline.pipeline.probe.process import Impossible, ProbeProcess, ProbeTask
from stageline.pipeline.probe.tasks import Arrays, Timing
from stageline.pipeline.probe.trace import Tracer
from stageline.pipeline.stages.stage import DeviceInfo

MAX_CHUNK = 256 << 20  # bytes of weights

Measured = TypeVar("Measured")

log = logging.getLogger(__name__)


class NodeProfiler:
    """The measured times and sizes of one model's nodes, for one sample."""

    def __init__(
        self,
        probe: ProbeProcess,
        model: Model,
        sample: Mapping[str, Array],
        memory: float = math.inf,
    ) -> None:
        """`memory` is the least that any of the devices may use."""
        self._probe, self._model, self._graph, self._sample = probe, model, model.graph, sample
        self._chunk_limit = min(MAX_CHUNK, memory / 2)
        self._position = {node: i for i, node in enumerate(model.graph.nodes)}
        self._key = model.digest, [(n, a.shape) for n, a in sample.items()], VERSION

    def sizes(self) -> dict[ir.Value, float]:
        """The bytes of each tensor that depends on the request."""
        written = cached(("sizes", self._key), self._measure_sizes)
        sizes: dict[ir.Value, float] = {
            value: self._sample[name_of(value)].nbytes for value in self._graph.inputs
        }
        for node, size in zip(self._graph.nodes, written, strict=True):
            sizes |= dict.fromkeys(writes(node), size / len(writes(node)))
        return sizes

    def speed(self, placement: Placement, device: DeviceInfo, batch: int = 1) -> Speed:
        """With `batch` copies of the sample joined. Measured once for each kind of device."""
        settings = placement.threads, placement.capture, placement.precision, placement.strict
        site, engine = placement.device.site, repr(placement.provider or placement.device.kind)
        key = self._key, engine, site and site.address, device, settings, batch
        return Speed(**cached(("nodes", key), lambda: asdict(self.measure_speed(placement, batch))))

    def measure_speed(self, placement: Placement, batch: int = 1) -> Speed:
        setting = f"{placement.threads} thread(s), " * placement.device.backend.needs_cores
        engine = placement.provider.name if placement.provider else placement.device
        log.info("measuring on %s: %sbatch %d", engine, setting, batch)
        seconds = np.zeros(len(self._graph.nodes))
        timings, moved, refusal = [], 0, ""
        for nodes, size, timing in self._measure(tasks.time_part, placement, batch):
            if isinstance(timing, Impossible):
                seconds[nodes], refusal = math.inf, refusal or self._with_names(timing)
                continue
            # Timing each kernel slows it, so those times only share out the chunk's own.
            shares = self._charge(timing, nodes)
            shares = shares if shares.any() else np.ones(len(shares))
            seconds[nodes] = shares / shares.sum() * timing.compute
            timings.append(timing)
            moved += size
        copy = sum(each.copy for each in timings)
        total = copy + sum(each.compute for each in timings)
        cores = sum(each.cpu for each in timings) / total if total else 0.0
        return Speed(seconds.tolist(), copy / max(1, moved), cores, refusal)

    def _measure_sizes(self) -> list[float]:
        """The bytes that each node writes."""
        log.info("measuring the sizes of the tensors")
        written = [0.0] * len(self._graph.nodes)
        for _, _, sizes in self._measure(tasks.size_part, any_cpu(), batch=1):
            for name, size in () if isinstance(sizes, Impossible) else sizes:
                if named := re.match(r"@(\d+)@", name):
                    written[int(named[1])] = size
        return written

    def _measure(
        self, task: ProbeTask[tuple[Arrays, Measured]], placement: Placement, batch: int
    ) -> Iterator[tuple[range, int, Measured | Impossible]]:
        """Each chunk's nodes, its bytes in and out, and what the task says of it.

        A chunk that the device refuses is halved until the nodes to blame stand alone.
        """
        inputs = dict(self._sample)
        for spec in self._model.inputs if batch > 1 else ():
            if spec.has_rows(array := inputs[spec.name]):
                inputs[spec.name] = np.concatenate([array] * batch)
        tracer, pending = Tracer(self._probe, inputs.items()), self._chunks()
        while pending:
            nodes = pending.pop(0)
            with about(self._model.source), tempfile.TemporaryDirectory() as folder:
                part, names = self._write(nodes, Path(folder))
                try:
                    feeds, outputs, measured = tracer.run(task, part, placement, part.inputs, names)
                except Impossible as refusal:
                    if halves := self._halve(nodes):
                        pending[:0] = halves
                        continue
                    tracer.run(tasks.run, part, any_cpu(), part.inputs, names)
                    yield nodes, 0, refusal
                except ConfigError as error:
                    shapes = {name: list(array.shape) for name, array in inputs.items()}
                    problem = f"it fails when measured with {shapes}; {ADVICE}"
                    raise ConfigError(f"{problem} ({self._with_names(error)})") from error
                else:
                    moved = sum(each.nbytes for each in [*feeds.values(), *outputs.values()])
                    yield nodes, moved, measured

    @cached_property
    def _places(self) -> Places:
        return Places.find(self._graph, self._graph.nodes, self._model.specs)

    def _chunks(self) -> list[range]:
        chunks, start, previous = [], 0, 0
        weights: dict[object, int] = {}
        for place in self._places.at[1:].tolist():
            more = self._graph.weights_of(self._graph.nodes[previous:place])
            if more and weights and sum((weights | more).values()) > self._chunk_limit:
                chunks.append(range(start, previous))
                start, weights = previous, {}
            weights |= more
            previous = place
        return [*chunks, range(start, previous)]

    def _halve(self, nodes: range) -> list[range]:
        first, last = (bisect_left(self._places.at, end) for end in (nodes.start, nodes.stop))
        middle = int(self._places.at[(first + last) // 2])
        return [range(nodes.start, middle), range(middle, nodes.stop)] if last > first + 1 else []

    def _write(self, nodes: range, folder: Path) -> tuple[Part, list[str]]:
        """The renamed chunk, and the true names of its outputs."""
        own = self._graph.nodes[nodes.start : nodes.stop]
        chunk = cut_out(self._graph, own, self._model.specs)
        names = [name_of(value) for value in chunk.graph.outputs]
        index = {name_of(writes(node)[0]): i for i, node in zip(nodes, own, strict=True)}
        for node in chunk.graph:
            if (i := index.get(name_of(writes(node)[0]))) is not None:
                node.name = f"@{i}@"
                for position, value in enumerate(writes(node)):
                    value.name = f"@{i}@{position}"
        return save_part(self._graph, chunk, folder / "chunk.onnx"), names

    def _charge(self, timing: Timing, nodes: range) -> Array:
        """A kernel with no index, such as a change of layout, goes to the node before it."""
        charged: defaultdict[int, float] = defaultdict(float)
        index = nodes.start
        for name, seconds in timing.kernels:
            index = int(named[1]) if (named := re.search(r"@(\d+)@", name)) else index
            charged[index] += seconds
        shares = np.zeros(len(nodes))
        for index, seconds in charged.items():
            shares[self._head(index, nodes, charged) - nodes.start] += seconds
        return shares

    def _head(self, index: int, nodes: range, charged: Mapping[int, float]) -> int:
        """The node that does the work of a kernel which is named after its last one."""
        node = self._graph.nodes[index]
        for value in reads(node) if node.op_type in EPILOGUES else ():
            before = self._position.get(value.producer(), -1)  # type: ignore[arg-type]
            if before in nodes and before not in charged and is_fused(value):
                return self._head(before, nodes, charged)
        return index

    def _with_names(self, error: Exception) -> str:
        def true_name(named: re.Match[str]) -> str:
            return display_name(self._graph.nodes[int(named[1])])

        return re.sub(r"@(\d+)@\d*", true_name, str(error))
