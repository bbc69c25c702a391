"""The CPU back end: ONNX Runtime, working in place on the request's slot.

To capture is to learn the shapes of the outputs. With those, later runs bind inputs and outputs
to the slot, and nothing is copied. Each slot keeps its binding for as long as its layout lasts.
"""

import operator
import os
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from stageline.common.arrays import CODES, Array
from stageline.common.errors import ConfigError, InputError, extra
from stageline.pipeline.core.ort import VERSION, profile_kernels, refusal, shrinking
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.graph.guards.session import open_guarded
from stageline.pipeline.stages.captures import Captures
from stageline.pipeline.stages.stage import (
    DeviceInfo,
    Outputs,
    Ran,
    Stage,
    TensorLayout,
    Upcoming,
)

_CPUINFO = Path("/proc/cpuinfo")
_SMALL_RUNS = 64  # after so many in a row, the memory of a far larger run is given back
_REPLAYED = Ran("replay")
_shape, _nbytes = operator.attrgetter("shape"), operator.attrgetter("nbytes")


def probe() -> list[DeviceInfo]:
    model = re.search(r"^model name\s*: (.+)", _CPUINFO.read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return [DeviceInfo(model[1] if model else platform.machine(), "bound", memory, VERSION)]


def check_bf16() -> None:
    if not re.search(r"\b(avx512|amx)_bf16\b", _CPUINFO.read_text()):
        name = probe()[0].name
        raise ConfigError(
            f"bf16 needs AVX512-BF16 or AMX instructions, and this {name} has neither"
        )
    if not find_spec("openvino"):
        raise ConfigError(f"bf16 runs through OpenVINO; install {extra('bf16')}")


def load(part: Part, placement: Placement) -> Stage:
    if placement.precision == "bf16":
        check_bf16()
    if not all(each.is_library for each in part.ops) or placement.precision == "bf16":
        from stageline.pipeline.stages.segments import SegmentedStage  # it brings ONNX in

        return SegmentedStage(part, placement, driver=None)
    return CpuStage(part, placement, lambda: nullcontext(part.path))


class _Bound(NamedTuple):
    """A session's binding, and the arrays that it points into."""

    inputs: Sequence[Array]
    size: int  # of those, in bytes
    layouts: Sequence[TensorLayout]
    outputs: Sequence[Array]
    binding: Any


class InPlace:
    """A session, with pairs of an input and an output bound to one array for good."""

    def __init__(
        self, session: Any, outputs: Sequence[str], shared: Mapping[tuple[str, str], Array]
    ) -> None:
        self._session, self._binding = session, session.io_binding()
        self._shared = shared  # the binding has only their addresses, so this keeps them alive
        kept = {output for _, output in shared}
        self._outputs = [name for name in outputs if name not in kept]
        for name in self._outputs:  # first, since results come in the order of binding
            self._binding.bind_output(name)
        for (input, output), array in shared.items():
            self._binding.bind_input(input, *_location(array))
            self._binding.bind_output(output, *_location(array))

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The other outputs, from the other inputs."""
        binding = self._binding
        for name, array in feeds.items():
            binding.bind_input(name, *_location(array))
        try:
            self._session.run_with_iobinding(binding)
            values = binding.get_outputs_as_ortvaluevector()
            return {name: values[i].numpy().copy() for i, name in enumerate(self._outputs)}
        finally:
            for name in self._outputs:  # or it would keep them, and insist on their shapes
                binding.bind_output(name)


class CpuStage:
    """A `Stage` that is one session of ONNX Runtime."""

    on_cpu: Sequence[str] = ()

    def __init__(
        self, part: Part, placement: Placement, file: Callable[[], AbstractContextManager[str]]
    ) -> None:
        """`file` gives the model's path, for as long as its context lasts."""
        self._file, self._threads = file, placement.threads
        with file() as path:
            # It would keep a plan of its memory for each length that a state ever has.
            patterns = not part.holding
            self._session = open_guarded(path, threads=self._threads, enable_mem_pattern=patterns)
        self._bound: WeakKeyDictionary[Outputs, _Bound] = WeakKeyDictionary()
        self._inputs, self._outputs = part.inputs, part.outputs
        ends = [*self._session.get_inputs(), *self._session.get_outputs()]
        # Strings are objects, not bytes in the slot, so there is nothing to bind.
        self._capture = placement.capture and all(end.type != "tensor(string)" for end in ends)
        # An empty list stands for outputs whose shapes turned out to depend on values.
        self._layouts: Captures[list[TensorLayout]] = Captures()
        self._largest = self._small_runs = 0
        self.device_name = probe()[0].name
        self.replay = "bound" if self._capture else "none"

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        bound = self._bound.get(outputs)
        if not (
            bound
            and all(map(operator.is_, bound.inputs, inputs))
            and outputs.reserve(bound.layouts) is bound.outputs
        ):
            bound = self._bind(inputs, outputs)
        size = bound.size if bound else _size(inputs)
        options = shrinking() if self._is_oversized(size) else None
        if bound:
            try:
                self._session.run_with_iobinding(bound.binding, options)
                return _REPLAYED
            except RuntimeError:  # on a new shape, or on a bad request, which now fails again
                del self._bound[outputs]
        return self._run_and_capture(inputs, outputs, options)

    def bind(self, shared: Mapping[tuple[str, str], Array]) -> InPlace:
        return InPlace(self._session, self._outputs, shared)

    def _is_oversized(self, size: int) -> bool:
        """Whether the session still has the memory of an unusually large request."""
        if size >= self._largest // 4:
            self._small_runs, self._largest = 0, max(size, self._largest)
            return False
        self._small_runs += 1
        if oversized := self._small_runs == _SMALL_RUNS:
            self._largest = size
        return oversized

    def _bind(self, inputs: Sequence[Array], outputs: Outputs) -> _Bound | None:
        """None unless the outputs' shapes are known."""
        if not (layouts := self._layouts.get(tuple(map(_shape, inputs)))):
            return None
        arrays, binding = outputs.reserve(layouts), self._session.io_binding()
        for name, array in zip(self._inputs, inputs, strict=True):
            binding.bind_input(name, *_location(array))
        for name, array in zip(self._outputs, arrays, strict=True):
            binding.bind_output(name, *_location(array))
        self._bound[outputs] = bound = _Bound(inputs, _size(inputs), layouts, arrays, binding)
        return bound

    def _run_and_capture(self, inputs: Sequence[Array], outputs: Outputs, options: object) -> Ran:
        arrays = self._run_unbound(inputs, options)
        started = time.monotonic()
        outputs.write(arrays)
        copy_seconds, key = time.monotonic() - started, tuple(map(_shape, inputs))
        is_new = self._capture and self._layouts.get(key) is None
        if self._capture:
            self._layouts.add(key, [(a.dtype, a.shape) for a in arrays if is_new])
        return Ran("capture" if is_new else "eager", copy_seconds)

    def _run_unbound(self, inputs: Sequence[Array], options: object) -> list[Array]:
        feeds = dict(zip(self._inputs, inputs, strict=True))
        try:
            arrays: list[Array] = self._session.run(self._outputs, feeds, options)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            if problem := refusal(error):
                raise InputError(problem) from error
            raise
        return arrays

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        feeds = dict(zip(self._inputs, inputs, strict=True))
        with self._file() as path:
            kernels = profile_kernels(path, feeds, threads=self._threads)
        return [(kernel.name, kernel.seconds) for kernel in kernels]

    def close(self) -> None:
        del self._bound, self._session


def _size(arrays: Sequence[Array]) -> int:
    return sum(map(_nbytes, arrays))


def _location(array: Array) -> tuple[object, ...]:
    return "cpu", 0, CODES[array.dtype], array.shape, array.ctypes.data
