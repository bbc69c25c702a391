"""A stage that runs through one of ONNX Runtime's execution providers, such as QNN or TensorRT.

ONNX Runtime gives its CPU provider whatever that one does not take. Those nodes are counted.
"""

import logging
import time
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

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
from stageline.pipeline.graph.guards.session import IN_ORDER, WEIGHTS_FOLDER
from stageline.pipeline.stages.fallback import summarize
from stageline.pipeline.stages.stage import Outputs, Ran, Upcoming

MAX_SESSIONS = 16  # of a provider that needs fixed shapes; each has its own copy of the weights

_RECORD = "session.record_ep_graph_assignment_info"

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
        self._is_fixed = traits_of(provider).fixed_shapes
        self._session = lru_cache(MAX_SESSIONS)(self._open)
        self._has_run = False
        self.on_cpu: Sequence[str] = ()
        if not self._is_fixed:
            self._session(())

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        session = self._session(tuple(each.shape for each in inputs) if self._is_fixed else ())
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

    def _open(self, shapes: tuple[Shape, ...]) -> OrtSession:
        model = self._with_shapes(shapes)
        session = self._start(model)
        left = [
            node
            for graph in session.get_provider_graph_assignment_info()
            if graph.ep_name == CPU_PROVIDER
            for node in graph.get_nodes()
        ]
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
            kind = RuntimeError if self._is_fixed else ConfigError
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
