"""A stage of a language model."""

import time
from typing import TYPE_CHECKING, cast

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.core.state import IDLE, DecoderInput
from stageline.pipeline.stages.captures import Captures
from stageline.pipeline.stages.cpu import CpuStage, InPlace
from stageline.pipeline.stages.holder import Holder, Tensors
from stageline.pipeline.stages.kv_cache import CacheIndex, KvCache
from stageline.pipeline.stages.sampling import sample
from stageline.pipeline.stages.stage import ArrayOutputs, Ran
from stageline.pipeline.stages.step import FED, LOGITS, NOTHING, TOKENS, Action, Row, Step

if TYPE_CHECKING:  # it brings ONNX in
    from stageline.pipeline.stages.segments import SegmentedStage


class DecoderStage(Holder):
    """A `Holder` of its layers' cache. It makes the model's own inputs. The last stage samples.

    A GPU keeps the cache in its own memory. On a CPU, GroupQueryAttention works in the cache
    itself. Otherwise the model gets padded copies.
    """

    def __init__(self, part: Part, placement: Placement) -> None:
        super().__init__(part, placement)
        holding = self._holding
        assert holding.decoder
        self._decoder = decoder = holding.decoder
        self._made = [each for each in decoder.inputs if each.name in holding.inputs]
        read = [each for each in decoder.cache if each.past in holding.inputs]
        self._own = [each for each in read if each.present in holding.outputs]
        self._measured = [each for each in read if each not in self._own]  # only for their shapes
        is_gpu = placement.device.backend.is_gpu
        self._on_device = cast("SegmentedStage", self._stage).cache if is_gpu else None
        self._cache: CacheIndex
        if self._on_device:
            self._cache = CacheIndex(holding.rows, self._on_device.token_bytes)
        else:
            self._cache = KvCache(self._own, holding.rows, holding.context)
        # Between stages, a tensor may have the batch along any axis, or in its values.
        is_whole = {*self._inputs} <= {FED} and TOKENS in self._outputs
        self._pads_batch = is_whole and bool(self._on_device)
        self._bindings: Captures[InPlace] | None = None
        if isinstance(self._stage, CpuStage) and all(each.in_place for each in self._own):
            self._bindings, self.replay = Captures(), "bound"

    @property
    def _bytes(self) -> int:
        return self._cache.bytes

    def _run(self, step: Step, inputs: Tensors) -> tuple[Tensors, Ran]:
        count = len(step.tokens[0])
        step = step.fed(inputs.pop(FED)) if FED in inputs else step
        longest = max(row.past for row in step.rows) + count
        if not longest <= step.width <= self._holding.context:
            raise IndexError(
                f"a sequence of {longest:,} tokens, padded to {step.width:,}, does not fit "
                f"the cache of {self._holding.context:,}"
            )
        self._cache.begin(step.rows)
        batch = _with_idle_rows(step) if self._pads_batch else step
        inputs |= {each.name: self._make(each, batch) for each in self._made}
        run = self._run_on_device if self._on_device else self._run_on_host
        results, ran = run(batch, inputs)
        self._cache.commit(step.rows, count)
        if TOKENS in self._outputs:
            logits = results[self._decoder.logits][: len(step.rows), -1]
            logits = logits.astype(np.float32, copy=False)
            rows = zip(logits, step.rows, strict=True)
            results[TOKENS] = np.array([sample(own, r.sampling, r.past + count) for own, r in rows])
            results[LOGITS] = logits if step.action is Action.SHOW else NOTHING
        return results, ran

    def _free(self, place: int, newest: int) -> None:
        if self._cache.stamps[place] <= newest:
            self._cache.free(place)

    def _make(self, wanted: DecoderInput, step: Step) -> Array:
        if wanted.role == "one":
            return np.ones((1,) * wanted.rank, wanted.dtype)
        if wanted.role == "tokens":
            return np.array(step.tokens, wanted.dtype)
        count, pasts = len(step.tokens[0]), np.array([[row.past] for row in step.rows])
        if wanted.role == "positions":
            return np.asarray(pasts + np.arange(count), wanted.dtype)
        columns = np.arange(step.width)[:: -1 if self._decoder.padding == "left" else 1]
        return np.asarray(columns < pasts + count, wanted.dtype)

    def _ends(self, step: Step) -> list[int]:
        """Where each row's past ends, once they are all padded to one length."""
        width = step.width - len(step.tokens[0])
        return [width if self._decoder.padding == "left" else row.past for row in step.rows]

    def _run_on_device(self, step: Step, inputs: Tensors) -> tuple[Tensors, Ran]:
        assert self._on_device
        count, ends, kept = len(step.tokens[0]), self._ends(step), ArrayOutputs()
        places = [(row.place, row.past, end) for row, end in zip(step.rows, ends, strict=True)]
        given = [inputs[name] for name in self._holding.inputs if name in inputs]
        ran = self._stage.run([*given, *self._on_device.feeds(places, step.width, count)], kept)
        presents = {each.present for each in self._own}
        names = (name for name in self._holding.outputs if name not in presents)
        return dict(zip(names, kept.arrays, strict=True)), ran

    def _run_on_host(self, step: Step, inputs: Tensors) -> tuple[Tensors, Ran]:
        assert isinstance(self._cache, KvCache)
        for each in self._measured:
            shape = len(step.rows), each.heads, step.width - len(step.tokens[0]), each.head_size
            inputs[each.past] = np.zeros(shape, each.dtype)
        run = self._run_on_copies if self._bindings is None else self._run_in_place
        return run(self._cache, step, inputs)

    def _run_in_place(self, cache: KvCache, step: Step, inputs: Tensors) -> tuple[Tensors, Ran]:
        assert isinstance(self._stage, CpuStage) and self._bindings is not None
        started = time.monotonic()
        span = cache.line_up(step.rows, step.first)
        copy = time.monotonic() - started
        binding = known = self._bindings.get(span)
        if not binding:
            pairs = [(each.past, each.present) for each in self._own]
            binding = self._stage.bind(dict(zip(pairs, cache.views(span), strict=True)))
            self._bindings.add(span, binding)
        return binding.run(inputs), Ran("replay" if known else "capture", copy)

    def _run_on_copies(self, cache: KvCache, step: Step, inputs: Tensors) -> tuple[Tensors, Ran]:
        count, started = len(step.tokens[0]), time.monotonic()
        width, ends = step.width - count, self._ends(step)
        pasts = zip(self._own, cache.padded(step.rows, ends, width), strict=True)
        copy = time.monotonic() - started
        results, ran = self._run_model(inputs | {each.past: past for each, past in pasts})
        cache.append(step.rows, ends, count, [results[each.present] for each in self._own])
        return results, ran._replace(copy_seconds=ran.copy_seconds + copy)


def _with_idle_rows(step: Step) -> Step:
    """With idle rows up to 1, 2, 3, 4, 6, 8, 12, 16 and so on, so that few batches are captured."""
    unit = max((1 << (len(step.rows) - 1).bit_length()) // 4, 1)
    idle = -len(step.rows) % unit
    rows, tokens = [*step.rows, *[Row(IDLE)] * idle], [*step.tokens, *[step.tokens[0]] * idle]
    return step._replace(rows=rows, tokens=tokens)
