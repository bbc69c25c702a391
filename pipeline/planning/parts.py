"""From a model's name to the parts that stages will run."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from stageline.pipeline.hub import fetch
from stageline.pipeline.partition.assign import Cut, assign
from stageline.pipeline.partition.graph import analyse, name_of
from stageline.pipeline.partition.reader import read_model
from stageline.pipeline.partition.split import save, split
from stageline.pipeline.plan import TensorSpec
from stageline.pipeline.planning.survey import declared_spec, infer_specs, time_nodes
from stageline.proto.arrays import Array
from stageline.proto.errors import ConfigError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """A stage's ONNX file, and the names of the tensors that it reads and writes."""

    path: Path
    nodes: int
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Parted:
    """A model in one part or several."""

    inputs: list[TensorSpec]
    outputs: list[tuple[TensorSpec, str]]  # each with its tensor's name in the parts
    parts: list[Part]


def make_parts(
    source: str,
    cuts: Sequence[Cut],
    folder: Path,
    sample_for: Callable[[Sequence[TensorSpec]], Mapping[str, Array]],
) -> Parted:
    """Cut a model and write its parts into `folder`, which this creates."""
    model = read_model(fetch(source))
    declared = [declared_spec(value) for value in model.graph.outputs]
    with _about(source):
        graph = analyse(model)
        inputs = [_plain("input", name_of(value), declared_spec(value)) for value in graph.inputs]
        specs = infer_specs(graph)
        outputs = []
        for (name, value), told in zip(graph.outputs, declared, strict=True):
            spec = _plain("output", name, specs.get(value))
            shape = told.shape if told and _agree(told, spec) else spec.shape
            outputs.append((replace(spec, name=name, shape=shape), name_of(value)))

    def measure() -> dict[ir.Node, float]:
        sample = sample_for(inputs)
        log.info("measuring %d nodes to balance the cuts", len(graph.nodes))
        with _about(source), tempfile.TemporaryDirectory(dir=folder) as scratch:
            return time_nodes(graph, sample, Path(scratch))

    folder.mkdir()
    parts = []
    for i, part in enumerate(split(graph, assign(graph, cuts, specs, measure), specs)):
        path = folder / f"{i}.onnx"
        save(part, path)
        reads, writes = part.graph.inputs, part.graph.outputs
        parts.append(Part(path, len(part.graph), [*map(name_of, reads)], [*map(name_of, writes)]))
    return Parted(inputs, outputs, parts)


def _agree(declared: TensorSpec, inferred: TensorSpec) -> bool:
    """Whether to believe an output's declared shape, which has better names but may be stale."""
    if declared.shape is None or not inferred.fits(declared.shape):
        return False
    pairs = zip(declared.shape, inferred.shape or (), strict=False)
    return not any(isinstance(told, int) and isinstance(found, str) for told, found in pairs)


def _plain(role: str, name: str, spec: TensorSpec | None) -> TensorSpec:
    if spec is None:
        raise ConfigError(
            f"its {role} {name!r} is not a tensor of floats, integers, bools or strings; "
            "export it without sequences, maps or such types as bfloat16 there"
        )
    return spec


@contextmanager
def _about(source: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"model {source}: {error}") from error
