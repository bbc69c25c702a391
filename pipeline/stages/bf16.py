"""A segment of a CPU stage in bfloat16. The one place that imports OpenVINO.

OpenVINO is not taken on trust: it miscompiles some graphs, and reads some operators in its own way.
The first request of each shape also runs in fp32, which answers for that shape from then on unless
the two agree. So OpenVINO never sees a request of a bad shape either. Nor does it see an empty
input: a kernel that then writes nothing could agree by luck, and later return old values.

It is compiled for the first shapes that it gets. A size that is then seen to vary is left open from
there on, so a segment is compiled at most once more for each axis of its inputs.
"""

import logging
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from stageline.common.arrays import Array, Shape
from stageline.common.errors import ConfigError
from stageline.pipeline.core.difference import TOLERANCE, difference, widened
from stageline.pipeline.core.ort import explain
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.stages.stage import ArrayOutputs, Mode, Outputs, Ran, Runnable, Upcoming

# Its only telemetry is in its model converter, which it imports if it can. With this, it cannot.
sys.modules |= dict.fromkeys(["openvino.tools.ovc", "openvino_telemetry"])  # type: ignore[arg-type]
openvino = import_module("openvino")

_OPEN = -1
_MAX_SHAPES = 1 << 16  # so many verdicts are kept
_PROFILE_RUNS = 5

log = logging.getLogger(__name__)


class Bf16Segment:
    """A segment in OpenVINO, with its fp32 version, `exact`, to check it and to fall back on."""

    def __init__(self, part: Part, placement: Placement, exact: Runnable) -> None:
        self._core, self._exact, self._capture = openvino.Core(), exact, placement.capture
        try:
            self._model = self._core.read_model(part.path)
        except RuntimeError as error:
            raise ConfigError(f"OpenVINO cannot read it; remove `precision` ({error})") from error
        self._inputs, self._outputs = part.inputs, part.outputs
        self._tolerance = widened(TOLERANCE, [placement])
        self._settings = {
            "INFERENCE_PRECISION_HINT": "bf16",
            "INFERENCE_NUM_THREADS": placement.threads,
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,  # the worker is on its cores already
            "SNIPPETS_MODE": "DISABLE",  # its fused attention is wrong for a fixed batch of 1
        }
        self._shapes: list[Shape] = []  # the model is compiled for these
        self._request: Any = None
        self._agrees: dict[tuple[object, ...], bool] = {}
        self._warned = False

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        if not all(array.size for array in inputs):
            return self._exact.run(inputs, outputs)._replace(mode="eager")
        key = tuple([_key_of(array) for array in inputs])
        mode: Mode = "replay" if key in self._agrees else "capture"
        if mode == "capture":
            agrees = self._try(inputs)
            if len(self._agrees) == _MAX_SHAPES:
                self._agrees.clear()
            self._agrees[key] = agrees
        elif self._agrees[key]:
            self._infer(self._request, inputs)
        # A number at the end of float32's range, as in some masks, is beyond that of bfloat16.
        results = self._results(self._request) if self._agrees[key] else []
        if not results or not all(np.isfinite(each).all() for each in results):
            return self._exact.run(inputs, outputs)._replace(mode="eager")
        started = time.monotonic()
        places = outputs.reserve([(each.dtype, each.shape) for each in results])
        for place, result in zip(places, results, strict=True):
            place[...] = result
        return Ran(mode if self._capture else "eager", time.monotonic() - started)

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        if not self._agrees.get(tuple(map(_key_of, inputs))):
            return self._exact.time_nodes(inputs)
        request = self._compile([array.shape for array in inputs], PERF_COUNT=True)
        for _ in range(_PROFILE_RUNS):
            self._infer(request, inputs)
        # A fused kernel gets a new name, and keeps a list of those of its nodes.
        kernels = request.get_compiled_model().get_runtime_model().get_ordered_ops()
        names = {
            k.friendly_name: k.get_rt_info()["originalLayersNames"].astype(str) for k in kernels
        }
        timed = (each for each in request.profiling_info if each.real_time)
        return [(names[each.node_name], each.real_time.total_seconds()) for each in timed]

    def close(self) -> None:
        self._exact.close()
        del self._request, self._model

    def _try(self, inputs: Sequence[Array]) -> bool:
        """Run them both ways. If the two agree, the results are in `_request`."""
        self._exact.run(inputs, right := ArrayOutputs())
        given = [array.shape for array in inputs]
        shapes = list(map(_covering, self._shapes or given, given))
        request = self._request if shapes == self._shapes else None
        try:
            request = request or self._compile(shapes)
            self._infer(request, inputs)
            error = max(map(difference, self._results(request), right.arrays))
            problem = f"it is off by {error:.2g}" if error > self._tolerance else ""
        except RuntimeError as failure:
            problem = f"OpenVINO fails: {explain(failure):.200}"
            if request is self._request:  # a failure leaves it in an unknown state
                self._request = self._compile(self._shapes) if self._shapes else None
        if not problem and request is not self._request:
            self._shapes, self._request, self._agrees = shapes, request, {}
        if problem and not self._warned:
            self._warned = True
            log.warning("part of a bf16 stage runs in fp32 for shapes %s, as %s", given, problem)
        return not problem

    def _compile(self, shapes: Sequence[Shape], **more: object) -> Any:
        model = self._model.clone()
        sizes = (openvino.PartialShape(list(shape)) for shape in shapes)
        model.reshape(dict(zip(self._inputs, sizes, strict=True)))
        return self._core.compile_model(model, "CPU", self._settings | more).create_infer_request()

    def _infer(self, request: Any, inputs: Sequence[Array]) -> None:
        # With one thread, its plain `infer` hides a failure, and leaves the last results in place.
        request.start_async(dict(zip(self._inputs, inputs, strict=True)))
        request.wait()

    def _results(self, request: Any) -> list[Array]:
        return [request.get_tensor(name).data for name in self._outputs]


def _key_of(array: Array) -> object:
    """The only integers here are those that follow from the request's shapes."""
    return (array.shape, hash(array.tobytes())) if array.dtype.kind == "i" else array.shape


def _covering(known: Shape, given: Shape) -> Shape:
    if len(known) != len(given):
        return given
    return tuple(a if a == b else _OPEN for a, b in zip(known, given, strict=True))
