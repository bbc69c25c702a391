"""A segment of a CPU stage in bfloat16. The one place that imports OpenVINO.

It is compiled for the first shapes that it gets. A size that is then seen to vary is left open from
there on, so a segment is compiled at most once more for each axis of its inputs.
"""

import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from stageline.pipeline.plan import Part, Placement
from stageline.pipeline.stages.stage import Mode, Outputs, Ran, Upcoming
from stageline.proto.arrays import Array, Shape
from stageline.proto.errors import ConfigError

# Its only telemetry is in its model converter, which it imports if it can. With this, it cannot.
sys.modules |= dict.fromkeys(["openvino.tools.ovc", "openvino_telemetry"])  # type: ignore[arg-type]
openvino = import_module("openvino")

_OPEN = -1
_PROFILE_RUNS = 5


class Bf16Segment:
    def __init__(self, part: Part, placement: Placement) -> None:
        self._core, self._capture = openvino.Core(), placement.capture
        try:
            self._model = self._core.read_model(part.path)
        except RuntimeError as error:
            raise ConfigError(f"OpenVINO cannot read it; remove `precision` ({error})") from error
        self._inputs, self._outputs = part.inputs, part.outputs
        self._settings = {
            "INFERENCE_PRECISION_HINT": "bf16",
            "INFERENCE_NUM_THREADS": placement.threads,
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,  # the worker is on its cores already
        }
        self._shapes: list[Shape] = []  # that it is compiled for
        self._request: Any = None

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        given = [array.shape for array in inputs]
        shapes = list(map(_covering, self._shapes or given, given))
        is_new = shapes != self._shapes
        request = self._compile(shapes) if is_new else self._request
        self._infer(request, inputs)
        self._shapes, self._request = shapes, request  # so a bad request leaves no trace
        started = time.monotonic()
        results = [request.get_tensor(name).data for name in self._outputs]
        places = outputs.reserve([(each.dtype, each.shape) for each in results])
        for place, result in zip(places, results, strict=True):
            place[...] = result
        mode: Mode = "capture" if is_new else "replay"
        return Ran(mode if self._capture else "eager", time.monotonic() - started)

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        request = self._compile([array.shape for array in inputs], PERF_COUNT=True)
        for _ in range(_PROFILE_RUNS):
            self._infer(request, inputs)
        timed = (
            (each.node_name, each.real_time.total_seconds()) for each in request.profiling_info
        )
        return [(name, seconds) for name, seconds in timed if seconds]

    def close(self) -> None:
        del self._request, self._model

    def _compile(self, shapes: Sequence[Shape], **more: object) -> Any:
        model = self._model.clone()
        sizes = (openvino.PartialShape(list(shape)) for shape in shapes)
        model.reshape(dict(zip(self._inputs, sizes, strict=True)))
        return self._core.compile_model(model, "CPU", self._settings | more).create_infer_request()

    def _infer(self, request: Any, inputs: Sequence[Array]) -> None:
        request.infer(dict(zip(self._inputs, inputs, strict=True)), share_outputs=True)


def _covering(known: Shape, given: Shape) -> Shape:
    if len(known) != len(given):
        return given
    return tuple(a if a == b else _OPEN for a, b in zip(known, given, strict=True))
