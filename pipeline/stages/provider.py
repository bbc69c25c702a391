"""A stage that runs through one of ONNX Runtime's execution providers, such as QNN or TensorRT.

ONNX Runtime gives its CPU provider whatever that one does not take. Those nodes are counted.
"""

import logging
import time
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stageline.common.arrays import Array, Shape
from stageline.common.errors import ConfigError, InputError
from stageline.pipeline.core.ort import (
    OrtSession,
    explain,
    onnxruntime,
    open_session,
    profile_kernels,
    refusal,
)
from stageline.pipeline.core.plan import Part, Placement, Provider
from stageline.pipeline.core.providers import CPU_PROVIDER, find_plug_in, options_of, traits_of
from stageline.pipeline.graph.guards.hazards import FUSES_INTO_HAZARD, RULES
from stageline.pipeline.graph.guards.nodes import add_guards
from stageline.pipeline.graph.guards.session import IN_ORDER, WEIGHTS_FOLDER, open_guarded
from stageline.pipeline.stages.fallback import summarize
from stageline.pipeline.stages.stage import Outputs, Ran, Upcoming

MAX_SESSIONS = 16  # of a provider that needs fixed shapes; each has its own copy of the weights

_RECORD = "session.record_ep_graph_assignment_info"
# In floats and quantized, since some NPUs have only one of the two.
_TRIVIAL = """<ir_version: 9, opset_import: ["": 17]> trivial (float[1,8] x, uint8[1,8] q)
    => (float[1,8] y, uint8[1,8] r) <float s = {1}, uint8 z = {0}> {
    y = Add(x, x) d = DequantizeLinear(q, s, z) e = Add(d, d) r = QuantizeLinear(e, s, z) }"""

# The types of result in which a provider with narrow integers would get each operator wrong.
_WIDE = onnx.TensorProto.INT64, onnx.TensorProto.UINT64
_GROWING = ["Add", "CumSum", "MatMul", "Mul", "Pow", "ReduceProd", "ReduceSum", "Sub", "Sum"]
_INEXACT_FOR = dict.fromkeys(_GROWING, _WIDE) | dict.fromkeys(
    ["Div", "Mod"], (*_WIDE, onnx.TensorProto.INT32)
)

log = logging.getLogger(__name__)


class ProviderStage:
    """A `Stage` that is one session, or one for each shape. Its `on_cpu` is the longest so far."""

    replay = "none"

    def __init__(self, part: Part, placement: Placement) -> None:
        provider = placement.provider
        assert provider
        if not all(each.is_library for each in part.ops):
            raise ConfigError("a `provider` cannot run operators from a Python file; move the cut")
        self._part, self._placement, self.device_name = part, placement, provider.name
        self._attach = _attachment(provider, options_of(provider, placement.precision))
        self._model = onnx.load(part.path, load_external_data=False)
        for node in self._model.graph.node:  # a provider tells by their names which it has taken
            node.name = node.name or next(filter(None, node.output), "")
        self._traits = traits_of(provider)
        self._session = lru_cache(MAX_SESSIONS)(self._open)
        self._has_run = False
        self.on_cpu: Sequence[str] = ()
        if self._traits.fixed_shapes:
            self._check_started()
        else:
            self._session(())

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        session = self._session_for(inputs)
        try:
            arrays = session.run(self._part.outputs, self._feeds(inputs))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            if problem := refusal(error):
                raise InputError(problem) from error
            raise
        self._has_run, started = True, time.monotonic()
        outputs.write(arrays)
        return Ran("eager", time.monotonic() - started)

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        """The CPU's times, to share out the stage's own: a provider runs many nodes as one."""
        return [each[:2] for each in profile_kernels(self._part.path, self._feeds(inputs))]

    def close(self) -> None:
        self._session.cache_clear()

    def _feeds(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return dict(zip(self._part.inputs, inputs, strict=True))

    def _session_for(self, inputs: Sequence[Array]) -> OrtSession:
        for name, array in self._feeds(inputs).items() if self._traits.narrow else ():
            if array.dtype.kind in "iu" and not np.array_equal(array, array.astype(np.int32)):
                raise InputError(
                    f"{name!r} has values past 32 bits, which {self.device_name} lacks"
                )
        if not self._traits.fixed_shapes:
            return self._session(())
        if not all(each.size for each in inputs):
            return self._for_empty
        return self._session(tuple(each.shape for each in inputs))

    @cached_property
    def _for_empty(self) -> OrtSession:
        """QNN crashes on an empty tensor."""
        log.warning("requests with an empty input run on the CPU, and not in %s", self.device_name)
        return open_guarded(self._part.path, threads=self._placement.threads)

    def _check_started(self) -> None:
        """A provider whose driver fails takes no node, and ONNX Runtime goes on without a word."""
        try:
            session = self._start(onnx.parser.parse_model(_TRIVIAL).SerializeToString())
        except RuntimeError as error:
            raise ConfigError(f"{error}; check its `options`") from error
        if not _nodes_of(session, self.device_name):
            raise ConfigError(f"{self.device_name} does not start; check its driver and `options`")

    def _check_integers(self, model: bytes, taken: Sequence[Any]) -> None:
        graph = onnx.shape_inference.infer_shapes(model).graph
        types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
        names = {node.name for node in taken}
        for node in (each for each in graph.node if each.name in names):
            if types.get(node.output[0]) in _INEXACT_FOR.get(node.op_type, ()):
                raise ConfigError(
                    f"{self.device_name} would not compute the integers of the {node.op_type} node "
                    f"{node.name!r} exactly; cut so that it falls in a cpu stage"
                )

    def _open(self, shapes: tuple[Shape, ...]) -> OrtSession:
        model = self._with_shapes(shapes)
        session = self._start(model)
        left = _nodes_of(session, CPU_PROVIDER)
        if self._traits.narrow:
            self._check_integers(model, _nodes_of(session, self.device_name))
        if self.device_name != CPU_PROVIDER:
            why = f"{self.device_name} does not take it"
            self._count([f"{node.op_type} node {node.name!r}: {why}" for node in left])
        hazards = {*RULES, FUSES_INTO_HAZARD, "If", "Loop", "Scan"}
        if any(node.op_type in hazards for node in left) and (guarded := add_guards(model)):
            return self._start(guarded, execution_order=IN_ORDER)
        return session

    def _with_shapes(self, shapes: Sequence[Shape]) -> bytes:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        given = dict(zip(self._part.inputs, shapes, strict=False))
        for value in (each for each in model.graph.input if each.name in given):
            shape, sizes = value.type.tensor_type.shape, given[value.name]
            if not shape.dim:  # its rank is open
                shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in sizes)
            for axis, size in zip(shape.dim, sizes, strict=False):
                if axis.dim_value <= 0:  # a request that breaks a fixed size is still to fail
                    axis.dim_value = size
        return model.SerializeToString()

    def _start(self, model: bytes, **settings: Any) -> OrtSession:
        entries = {_RECORD: "1", WEIGHTS_FOLDER: str(Path(self._part.path).absolute().parent)}
        threads, name = self._placement.threads, self.device_name
        try:
            session = open_session(
                model, threads=threads, entries=entries, attach=self._attach, **settings
            )
        except Exception as error:  # with fixed shapes, the request's may be at fault
            kind = RuntimeError if self._traits.fixed_shapes else ConfigError
            raise kind(f"{name} cannot load it: {explain(error)}") from error
        if name not in session.get_providers():
            raise ConfigError(f"{name} is installed, but does not start; its own log says why")
        return session

    def _count(self, reasons: Sequence[str]) -> None:
        if reasons and self._placement.strict:
            remedy = "move the cut with `until`, or turn `strict` off"
            raise ConfigError(f"cannot run the {summarize(reasons)}; {remedy}")
        if len(reasons) > len(self.on_cpu):
            self.on_cpu = reasons
            if self._has_run:  # the warning at the start knew only the sample's shapes
                log.warning("for a new shape, the CPU runs the %s", summarize(reasons))


def _nodes_of(session: OrtSession, provider: str) -> list[Any]:
    graphs = session.get_provider_graph_assignment_info()
    return [node for graph in graphs if graph.ep_name == provider for node in graph.get_nodes()]


def _attachment(provider: Provider, options: dict[str, str]) -> Callable[[Any], list[Any] | None]:
    """What `open_session` takes as `attach`."""
    if not (module := find_plug_in(provider)):
        return lambda _: [(provider.name, options)]
    _register(provider.name, module)
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == provider.name]
    if not devices:
        raise ConfigError(f"{provider.name} is installed, but finds no device on this machine")
    return lambda settings: settings.add_provider_for_devices(devices[:1], options)


@cache
def _register(name: str, module: str) -> None:
    try:
        onnxruntime.register_execution_provider_library(
            name, import_module(module).get_library_path()
        )
    except Exception as error:
        raise ConfigError(f"the plug-in {module} does not load: {explain(error)}") from error
