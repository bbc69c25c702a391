"""A model that has been read, with what ONNX Runtime can tell of its tensors."""

from collections.abc import Collection, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stageline.common.errors import ConfigError
from stageline.pipeline.core.hub import fetch, fetch_beside
from stageline.pipeline.core.plan import TensorSpec, UserOperator
from stageline.pipeline.graph.defaults import take_defaults
from stageline.pipeline.graph.functions import inline_functions
from stageline.pipeline.graph.graph import Graph, all_writes, analyse, name_of, spec_of
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.reader import read_model
from stageline.pipeline.graph.types import infer
from stageline.pipeline.graph.widening import widen


@dataclass(frozen=True)
class Model:
    """A model's graph, with the specs of its tensors."""

    source: str
    path: Path
    graph: Graph
    digest: str  # it covers everything but the values of the large weights
    specs: dict[ir.Value, TensorSpec]  # a tensor that is not here cannot travel between stages
    inputs: list[TensorSpec]
    outputs: list[tuple[TensorSpec, str]]  # each with the name of the tensor behind it

    def widened(self) -> "Model":
        """The model to cut, with float32 between its nodes. This one's graph is used up."""
        with about(self.source):
            if (graph := widen(self.graph)) is self.graph:
                return self
            digest, specs = infer(graph, all_writes(graph.nodes))
        return replace(self, graph=graph, digest=digest, specs=specs)


def load_model(
    source: str,
    shapes: Container[str] = (),
    ops: Collection[UserOperator] = (),
    fetched: Path | None = None,
    settable: Container[str] = (),
) -> Model:
    """For a stage's file, `shapes` names the inputs that are arithmetic on shapes.

    `fetched` is the source's file, if that and its data are here already. Inputs with defaults
    that are `settable` become optional ones.
    """
    path = fetched or fetch(source)
    model = read_model(path) if fetched else read_model(path, partial(fetch_beside, source))
    declared = [spec_of(value) for value in model.graph.outputs]
    with about(source):
        if ops:
            inline_functions(model, ops)
        defaults = take_defaults(model, settable)
        graph = analyse(model, shapes, ops)
        inputs = [_plain("input", name_of(value), spec_of(value)) for value in graph.inputs]
        inputs = [
            replace(s, optional=s.name in defaults, default=defaults.get(s.name, b""))
            for s in inputs
        ]
        digest, specs = infer(graph, all_writes(graph.nodes))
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
