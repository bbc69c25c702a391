"""A stage of a language model."""

import time

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.core.state import DecoderInput
from stageline.pipeline.stages.captures import Captures
from stageline.pipeline.stages.cpu import CpuStage, InPlace
from stageline.pipeline.stages.holder import Holder, Tensors
from stageline.pipeline.stages.kv_cache import KvCache
from stageline.pipeline.stages.sampling import sample
from stageline.pipeline.stages.stage import Ran
from stageline.pipeline.stages.step import FED, LOGITS, NOTHING, TOKENS, Action, Step


class DecoderStage(Holder):
    """A `Holder` of its layers' cache. It makes the model's own inputs, and the last one samples.

    On a CPU, GroupQueryAttention works in the cache itself. Otherwise the model gets padded copies.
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
        self._cache = KvCache(self._own, holding.rows, holding.context)
        self._bindings: Captures[InPlace] | None = None
        if isinstance(self._stage, CpuStage) and all(each.in_place for each in self._own):
            self._bindings, self.replay = Captures(), "bound"

    @property
    def _bytes(self) -> int:
        return self._cache.bytes

    def _run(self, step: Step, inputs: Tensors) -> tuple[Tensors, Ran]:
        count = len(step.tokens[0])
        step = step.fed(inputs.pop(FED)) if FED in inputs else step
        self._cache.begin(step.rows)
        inputs |= {each.name: self._make(each, step) for each in self._made}
        for each in self._measured:
            shape = len(step.rows), each.heads, step.width - count, each.head_size
            inputs[each.past] = np.zeros(shape, each.dtype)
        run = self._run_on_copies if self._bindings is None else self._run_in_place
        results, ran = run(step, inputs)
        self._cache.commit(step.rows, count)
        if TOKENS in self._outputs:
            logits = results[self._decoder.logits][:, -1].astype(np.float32, copy=False)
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

    def _run_in_place(self, step: Step, inputs: Tensors) -> tuple[Tensors, Ran]:
        assert isinstance(self._stage, CpuStage) and self._bindings is not None
        started = time.monotonic()
        span = self._cache.line_up(step.rows, step.first)
        copy = time.monotonic() - started
        binding = known = self._bindings.get(span)
        if not binding:
            pairs = [(each.past, each.present) for each in self._own]
            binding = self._stage.bind(dict(zip(pairs, self._cache.views(span), strict=True)))
            self._bindings.add(span, binding)
        return binding.run(inputs), Ran("replay" if known else "capture", copy)

    def _run_on_copies(self, step: Step, inputs: Tensors) -> tuple[Tensors, Ran]:
        count, started = len(step.tokens[0]), time.monotonic()
        width = step.width - count
        ends = [width if self._decoder.padding == "left" else row.past for row in step.rows]
        pasts = zip(self._own, self._cache.padded(step.rows, ends, width), strict=True)
        copy = time.monotonic() - started
        results, ran = self._run_model(inputs | {each.past: past for each, past in pasts})
        self._cache.append(step.rows, ends, count, [results[each.present] for each in self._own])
        return results, ran._replace(copy_seconds=ran.copy_seconds + copy)
