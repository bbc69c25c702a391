"""A stage that is not ONNX Runtime's alone: it is on a GPU or in bf16, or has users' operators.

Its segments run in turn, and their tensors pass through the host. Usually there is just one.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stageline.common.arrays import DTYPES, Array
from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.graph.blocked import pack_weights
from stageline.pipeline.graph.functions import inline_functions
from stageline.pipeline.graph.graph import (
    Graph,
    all_reads,
    analyse,
    find_operator,
    name_of,
    reads,
    writes,
)
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.reader import read_model
from stageline.pipeline.graph.split import cut_out, save
from stageline.pipeline.graph.types import Specs, infer_all
from stageline.pipeline.graph.widening import widen
from stageline.pipeline.kernels.cache import DeviceCache
from stageline.pipeline.kernels.constants import evaluate_constants
from stageline.pipeline.kernels.lowering import Lowering
from stageline.pipeline.kernels.operators import NodeContext
from stageline.pipeline.kernels.tensor import FLOAT, HALF
from stageline.pipeline.stages import cpu
from stageline.pipeline.stages.division import Segment, divide, split_off_bf16
from stageline.pipeline.stages.fallback import summarize
from stageline.pipeline.stages.gpu.driver import Driver
from stageline.pipeline.stages.gpu.gpu import Gpu
from stageline.pipeline.stages.gpu.segment import GpuSegment
from stageline.pipeline.stages.ops import NumpyNode
from stageline.pipeline.stages.stage import ArrayOutputs, Mode, Outputs, Ran, Runnable, Upcoming

_CHEAPEST_FIRST: tuple[Mode, ...] = ("replay", "eager", "capture")


class _LoadedSegment(NamedTuple):
    """A segment that is ready to run, with the tensors that it reads and writes."""

    runs: Runnable
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]


class SegmentedStage:
    """A `Stage` that runs its segments in turn.

    With a `cache`, it neither takes a decoder's pasts nor returns its presents. The cache's own
    inputs come last instead.
    """

    def __init__(self, part: Part, placement: Placement, driver: Driver | None) -> None:
        model = read_model(Path(part.path))
        inline_functions(model, part.ops)
        if driver:
            pack_weights(model.graph)
        graph = widen(analyse(model, part.shapes, part.ops))
        specs, codes = infer_all(graph)
        types = {value: DTYPES[code] for value, code in codes.items() if code in DTYPES}
        division = divide(graph, types, gpu=driver is not None)
        if placement.strict and division.on_cpu:
            remedy = "move the cut with `until`, put the stage on cpu, or turn `strict` off"
            raise ConfigError(f"cannot run the {summarize(division.on_cpu)}; {remedy}")
        segments = division.segments
        if placement.precision == "bf16":
            segments = split_off_bf16(graph, segments, types)
        info = driver.info if driver else cpu.probe()[0]
        self.device_name = info.name
        self.on_cpu: Sequence[str] = division.on_cpu
        self.replay = info.replay if placement.capture else "none"

        self.gpu = gpu = Gpu(driver, placement) if driver else None
        self.cache = cache = _device_cache(gpu, graph, part, segments) if gpu else None
        if cache:
            given = (value for value in graph.inputs if value not in cache.pasts)
            results = (each for each in graph.outputs if each[1] not in cache.presents)
            graph = replace(graph, inputs=(*given, *cache.inputs), outputs=tuple(results))
        self._inputs, self._outputs = graph.inputs, [value for _, value in graph.outputs]
        outside = (n for s in segments if s.runs_on in ("gpu", "numpy") for n in s.nodes)
        constants = evaluate_constants(graph, outside)
        # A GPU has its own copy. NumPy reads them at every run.
        in_numpy = all_reads(n for s in segments if s.runs_on == "numpy" for n in s.nodes)
        self._constants = {v: constants[v].values() for v in in_numpy if graph.is_constant(v)}
        self._steps: list[_LoadedSegment] = []
        for segment in segments:
            inputs, outputs = graph.inputs_of(segment.nodes), graph.outputs_of(segment.nodes)
            if cache and segment.runs_on == "gpu":
                inputs = [*(value for value in inputs if value not in cache.pasts), *cache.inputs]
            if len(segments) == 1 and segment.runs_on == "gpu":
                inputs, outputs = [*self._inputs], self._outputs
            runs: Runnable
            node = next(iter(segment.nodes))
            if gpu and segment.runs_on == "gpu":
                lowering = Lowering(
                    graph, segment.nodes, (inputs, outputs), types, constants, cache
                )
                runs = GpuSegment(lowering, gpu)
            elif own := find_operator(node, graph.ops):
                runs, inputs = NumpyNode(NodeContext(node, graph.opset, types), own), reads(node)
            else:
                names = Part("", [*map(name_of, inputs)], [*map(name_of, outputs)])
                runs = _open(segment, names, placement, partial(_write, graph, segment, specs))
            self._steps.append(_LoadedSegment(runs, inputs, outputs))
        self._last_reads = {v: step for step in self._steps for v in step.inputs}
        self._is_whole = [step[1:] for step in self._steps] == [([*self._inputs], self._outputs)]

    @property
    def segments(self) -> list[Runnable]:
        return [step.runs for step in self._steps]

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        if self._is_whole:
            return self._steps[0].runs.run(inputs, outputs, upcoming)
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        rans = [self._run(step, values) for step in self._steps]
        outputs.write([values[value] for value in self._outputs])
        mode = max((ran.mode for ran in rans), key=_CHEAPEST_FIRST.index)
        return Ran("eager" if self.replay == "none" else mode, sum(r.copy_seconds for r in rans))

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        times = []
        for step in self._steps:
            times += step.runs.time_nodes([values[value] for value in step.inputs])
            self._run(step, values)
        return times

    def close(self) -> None:
        for segment in self.segments:
            segment.close()

    def _run(self, step: _LoadedSegment, values: dict[ir.Value, Array]) -> Ran:
        kept = ArrayOutputs()
        ran = step.runs.run([values[value] for value in step.inputs], kept)
        values.update(zip(step.outputs, kept.arrays, strict=True))
        for value in step.inputs:
            if self._last_reads[value] is step and value not in self._outputs:
                del values[value]
        return ran


def _device_cache(
    gpu: Gpu, graph: Graph, part: Part, segments: Sequence[Segment]
) -> DeviceCache | None:
    """A decoder's cache, unless any node that uses it has to run on the CPU."""
    if not (part.holding and part.holding.decoder):
        return None
    cache = DeviceCache(graph, part.holding, HALF if gpu.placement.precision == "fp16" else FLOAT)
    for node in (node for each in segments if each.runs_on != "gpu" for node in each.nodes):
        if cache.pasts.keys() & reads(node) or cache.presents.keys() & writes(node):
            return None
    try:
        gpu.reserve(cache.buffers)
    except MemoryError as error:
        remedy = "lower `max_context` or `max_sequences`, or give it fewer layers"
        raise ConfigError(f"its cache does not fit ({error}); {remedy}") from error
    return cache


def _open(
    segment: Segment,
    names: Part,
    placement: Placement,
    file: Callable[[], AbstractContextManager[str]],
) -> Runnable:
    exact = cpu.CpuStage(names, placement, file)
    if segment.runs_on == "onnxruntime":
        return exact
    from stageline.pipeline.stages.bf16 import Bf16Segment  # OpenVINO is an extra

    with file() as path:
        return Bf16Segment(replace(names, path=path), placement, exact)


@contextmanager
def _write(graph: Graph, segment: Segment, specs: Specs) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        save(cut_out(graph, [*segment.nodes], specs), Path(folder, "segment.onnx"))
        yield f"{folder}/segment.onnx"
