"""What keeps a pipeline busy while it is measured: requests, sequences of them, or answers."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from stageline.common.arrays import Array
from stageline.common.calls import Calls
from stageline.common.sequence import SequenceCalls
from stageline.pipeline.tools.load import latencies, throughput

Times = Mapping[str, Sequence[float]]  # seconds that callers waited, by what they waited for
Item = TypeVar("Item")
Value = TypeVar("Value")


class Measured(NamedTuple):
    """What callers saw of a full pipeline."""

    rate: float  # in the workload's unit, per second
    times: Times


@dataclass(frozen=True)
class Requests:
    """One request, sent again and again."""

    request: Mapping[str, Array]
    batch: int = 1  # how many of them the pipeline joins
    others: Sequence[Mapping[str, Array]] = ()  # that take turns with it in a full pipeline
    workers: int = 0  # that it has to keep busy, if not all

    unit: ClassVar = "requests"

    @property
    def fullness(self) -> str:
        return "with the pipeline full"

    def __str__(self) -> str:
        return ", ".join(f"{n} {'x'.join(map(str, a.shape))}" for n, a in self.request.items())

    def describe(self) -> dict[str, Any]:
        return {"shapes": {name: list(array.shape) for name, array in self.request.items()}}

    def warm_up(self, pipeline: Calls) -> None:
        pipeline.infer(self.request)

    def run_full(self, pipeline: Calls, seconds: float) -> Measured:
        rate = throughput(pipeline, self.request, seconds, self.batch, self.others, self.workers)
        return Measured(rate, {})

    def latencies(self, pipeline: Calls, seconds: float) -> list[float]:
        return latencies(pipeline, self.request, seconds)


@dataclass(frozen=True)
class Sequences(Requests):
    """Callers that each send the request again and again, in a sequence of their own."""

    sequences: int = 1

    @property
    def fullness(self) -> str:
        return _at_once(self.sequences)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"sequences": self.sequences}

    def warm_up(self, pipeline: Calls) -> None:
        with pipeline.sequence() as sequence:
            sequence.infer(self.request)

    def run_full(self, pipeline: Calls, seconds: float) -> Measured:
        def call(sequence: SequenceCalls) -> int:
            count = 0
            while not count or time.monotonic() < started + seconds:
                sequence.infer(self.request)
                count += 1
            return count

        with ExitStack() as stack:
            callers = [stack.enter_context(pipeline.sequence()) for _ in range(self.sequences)]
            started = time.monotonic()
            return Measured(sum(_together(call, callers)) / (time.monotonic() - started), {})

    def latencies(self, pipeline: Calls, seconds: float) -> list[float]:
        with pipeline.sequence() as sequence:
            return latencies(sequence, self.request, seconds)


@dataclass(frozen=True)
class Answers:
    """Rounds of answers that are all asked for at once.

    Only whole answers are timed, so that prompts take their true share. No prompt continues an
    earlier answer, so no cache is reused.
    """

    sequences: int
    prompt_tokens: int
    answer_tokens: int

    unit: ClassVar = "tokens"

    @property
    def fullness(self) -> str:
        return _at_once(self.sequences)

    def __str__(self) -> str:
        return f"{self.prompt_tokens:,}-token prompts, {self.answer_tokens:,}-token answers"

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    def warm_up(self, pipeline: Calls) -> None:
        replace(self, answer_tokens=min(4, self.answer_tokens)).run_full(pipeline, 0)

    def run_full(self, pipeline: Calls, seconds: float) -> Measured:
        vocabulary, random = pipeline.describe()["generate"]["vocabulary"], np.random.default_rng()
        waits: list[Array] = []
        started = time.monotonic()
        while not waits or time.monotonic() < started + seconds:
            prompts = random.integers(vocabulary, size=(self.sequences, self.prompt_tokens))
            waits += _together(partial(self._answer, pipeline), prompts.tolist())
        rate, table = sum(map(len, waits)) / (time.monotonic() - started), np.array(waits)
        return Measured(
            rate, {"first_token": [*table[:, 0]], "between_tokens": [*table[:, 1:].flat]}
        )

    def latencies(self, pipeline: Calls, seconds: float) -> list[float]:
        """Between the tokens of one answer at a time."""
        times = replace(self, sequences=1).run_full(pipeline, seconds).times
        return list(times["between_tokens"] or times["first_token"])

    def _answer(self, pipeline: Calls, prompt: list[int]) -> Array:
        """The seconds before each token."""
        asked = time.monotonic()
        tokens = pipeline.generate(prompt, max_tokens=self.answer_tokens, ignore_eos=True)
        return np.diff([asked, *(time.monotonic() for _ in tokens)])


Workload = Requests | Answers


def _at_once(sequences: int) -> str:
    return f"with {sequences} sequences at once" if sequences > 1 else "with one sequence"


def _together(call: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
    """A thread for each item. After an error or an interrupt, they end with the pipeline."""
    pool = ThreadPoolExecutor(len(items))
    try:
        return [each.result() for each in as_completed(pool.submit(call, item) for item in items)]
    finally:
        pool.shutdown(wait=False)
