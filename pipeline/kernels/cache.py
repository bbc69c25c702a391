"""A decoder's keys and values, where they stay on the device between the runs of a stage.

Each tensor is [rows, heads, context, head_size], in which a sequence has a row. In place of the
pasts, a run gets the rows and lengths of its sequences as data. GroupQueryAttention works in the
cache itself. Any other reader gets a padded copy of the past, and the end of its present is kept.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stageline.common.arrays import Array, DType
from stageline.common.errors import ConfigError
from stageline.pipeline.core.state import IDLE, CacheTensor, Holding
from stageline.pipeline.graph.graph import Graph
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.kernels.builder import MAX_ELEMENTS, Builder
from stageline.pipeline.kernels.codegen.source import store
from stageline.pipeline.kernels.tensor import FLOAT, INT, Buffer, Tensor

_RECALL = """
const int b = first / size / width / heads, head = first / size / width % heads;
const int age = places(3 * b + 2) - first / size % width, token = places(3 * b + 1) - age;
const int held = age > 0 && token >= 0;
const int start = (places(3 * b) * heads + head) * context * size;
const int from = held ? start + token * size + first % size : 0;
"""
_KEEP = """
const int b = GROUP / count / heads, head = GROUP / count % heads, s = GROUP % count;
const int from = b * x_row + head * x_head + (places(3 * b + 2) + s) * x_token;
const int to = ((places(3 * b) * heads + head) * context + places(3 * b + 1) + s) * size;
if (places(3 * b) >= 0) for (int d = THREAD; d < size; d += THREADS) {store}
"""


@dataclass(frozen=True)
class _Kept:
    """One tensor of the cache."""

    spec: CacheTensor
    tensor: Tensor | None  # None if another stage has it, and this one reads only its shape


class DeviceCache:
    """The cache of one stage, and the steps that read and write it."""

    def __init__(self, graph: Graph, holding: Holding, dtype: DType) -> None:
        assert holding.decoder
        self._rows, self._context = holding.rows, holding.context
        inputs, outputs = {value.name: value for value in graph.inputs}, dict(graph.outputs)
        self.pasts: dict[ir.Value, _Kept] = {}
        self.presents: dict[ir.Value, _Kept] = {}
        for each in (each for each in holding.decoder.cache if each.past in inputs):
            is_own = each.present in outputs
            kept = _Kept(each, self._tensor(each, dtype) if is_own else None)
            self.pasts[inputs[each.past]] = kept
            self.presents |= {outputs[each.present]: kept} if is_own else {}
        self.buffers = [each.tensor.buffer for each in self.presents.values() if each.tensor]
        self.inputs = ir.Value(name="@places"), ir.Value(name="@sizes")

    @property
    def token_bytes(self) -> int:
        return sum(buffer.size for buffer in self.buffers) // (self._rows * self._context)

    def feeds(self, places: Sequence[tuple[int, int, int]], width: int, count: int) -> list[Array]:
        """The values of `inputs`, for a step that adds `count` tokens and is padded to `width`.

        A place is a sequence's row, the length of its past, and where that ends once it is padded.
        Kernels rely on what is checked here. The second value has only a shape, for the key.
        """
        for row, past, end in places:
            fits = 0 <= past <= end <= width - count and width <= self._context
            if not fits or not (0 <= row < self._rows or (row, past) == (IDLE, 0)):
                raise IndexError(f"{past + count:,} tokens in row {row} do not fit the cache")
        return [np.array(places, INT), np.empty((0, width - count, count), INT)]

    def read(self, builder: Builder, past: ir.Value, tensors: Mapping[ir.Value, Tensor]) -> Tensor:
        places, sizes = (tensors[value] for value in self.inputs)
        spec, cache = self.pasts[past].spec, self.pasts[past].tensor
        out = Tensor.empty(FLOAT, (places.shape[0], spec.heads, sizes.shape[1], spec.head_size))
        if not cache:
            return out
        if spec.in_place:
            builder.cache_rows = places.select(1, range(1))
            return cache.select(0, range(places.shape[0]))
        arguments = self._arguments(spec) | {"width": sizes.shape[1]}
        value = "held ? cache(from + at) : 0.0f"
        return builder.produce(
            out, spec.head_size, _RECALL, value, cache=cache, places=places, **arguments
        )

    def keep(self, builder: Builder, present: ir.Value, tensors: Mapping[ir.Value, Tensor]) -> None:
        places, sizes = (tensors[value] for value in self.inputs)
        kept, x = self.presents[present], tensors[present]
        spec, cache = kept.spec, kept.tensor
        if not cache or spec.in_place:
            return
        rows, (_, width, count) = places.shape[0], sizes.shape
        if x.shape != (wanted := (rows, spec.heads, width + count, spec.head_size)):
            raise ValueError(f"{spec.present!r} is {list(x.shape)}, and not {list(wanted)}")
        steps = zip(["x_row", "x_head", "x_token", "x_step"], x.strides, strict=True)
        builder.call(
            [cache],
            _KEEP.format(store=store(cache.dtype, "cache", "to + d", "x(from + d * x_step)")),
            rows * spec.heads * count,
            cache=cache,
            places=places,
            x=x,
            count=count,
            **self._arguments(spec) | dict(steps),
        )

    def _arguments(self, spec: CacheTensor) -> dict[str, int]:
        return {"heads": spec.heads, "context": self._context, "size": spec.head_size}

    def _tensor(self, spec: CacheTensor, dtype: DType) -> Tensor:
        shape = self._rows, spec.heads, self._context, spec.head_size
        if (count := int(np.prod(shape))) > MAX_ELEMENTS:
            raise ConfigError(
                f"the cache {spec.past!r} would have over {MAX_ELEMENTS:,} elements; "
                "lower `max_context` or `max_sequences`"
            )
        return Tensor.whole(Buffer(dtype, count, lasts=True), shape)
