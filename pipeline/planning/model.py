"""A model that has been read, with what ONNX Runtime can tell of its tensors."""

import hashlib
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from stageline.pipeline.hub import fetch, fetch_beside
from stageline.pipeline.ort import explain, open_session
from stageline.pipeline.partition.graph import Graph, analyse, name_of, writes
from stageline.pipeline.partition.reader import read_model
from stageline.pipeline.partition.split import extract
from stageline.pipeline.partition.weights import SMALL_BYTES
from stageline.pipeline.plan import Dimension, TensorSpec
from stageline.proto.arrays import DTYPES
from stageline.proto.errors import ConfigError

_ORT_TYPES = {f"tensor({ir.DataType(code).name.lower()})": dtype for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Model:
    source: str
    path: Path
    graph: Graph
    digest: str  # of everything but the values of its large weights
    specs: dict[ir.Value, TensorSpec]  # of each computed tensor that can travel between stages
    inputs: list[TensorSpec]
    outputs: list[tuple[TensorSpec, str]]  # each with the name of the tensor behind it


def load_model(source: str, shapes: Container[str] = ()) -> Model:
    """For a stage's file, `shapes` names the inputs that are arithmetic on shapes."""
    path = fetch(source)
    model = read_model(path, partial(fetch_beside, source))
    declared = [_declared(value) for value in model.graph.outputs]
    with about(source):
        graph = analyse(model, shapes)
        inputs = [_plain("input", name_of(value), _declared(value)) for value in graph.inputs]
        digest, specs = _infer(graph)
        outputs = []
        for (name, value), told in zip(graph.outputs, declared, strict=True):
            spec = _plain("output", name, specs.get(value))
            shape = told.shape if told and _agree(told, spec) else spec.shape
            outputs.append((replace(spec, name=name, shape=shape), name_of(value)))
    return Model(source, path, graph, digest, specs, inputs, outputs)


@contextmanager
def about(source: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"model {source}: {error}") from error


def _declared(value: ir.Value) -> TensorSpec | None:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype not in DTYPES:
        return None
    shape = None
    if value.shape is not None:
        shape = _dimensions(s if isinstance(s, int) else s.value for s in value.shape)
    return TensorSpec(name_of(value), DTYPES[value.type.dtype], shape)


def _infer(graph: Graph) -> tuple[str, dict[ir.Value, TensorSpec]]:
    """Unlike ONNX's own inference, ONNX Runtime's knows its contrib operators, and checks on the
    way that it can run the model. It does not need the weights' values for that."""
    large = {
        weight
        for weight in graph.model.graph.initializers.values()
        if weight.const_value is not None and weight.const_value.nbytes > SMALL_BYTES
    }
    values = [value for node in graph.nodes for value in writes(node)]
    skeleton = ir.to_proto(extract(graph, graph.nodes, values, as_inputs=large)).SerializeToString()
    try:
        session = open_session(skeleton, optimize=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise ConfigError(
            f"ONNX Runtime cannot load it: {explain(error)} "
            "(export it for an older opset, or upgrade onnxruntime)"
        ) from error
    return hashlib.sha256(skeleton).hexdigest(), {
        # An empty shape is how it reports both a scalar and an unknown rank.
        value: TensorSpec(found.name, _ORT_TYPES[found.type], _dimensions(found.shape) or None)
        for value, found in zip(values, session.get_outputs(), strict=True)
        if found.type in _ORT_TYPES
    }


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


def _dimensions(sizes: Iterable[Dimension]) -> tuple[Dimension, ...]:
    return tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)
