"""The calls that `Pipeline` and `Client` both answer, and what each promises."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from typing import Any, Literal, Self, overload

from numpy.typing import ArrayLike

from stageline.common.arrays import Inputs
from stageline.common.generation import Prompt, Question, Token
from stageline.common.result import Result
from stageline.common.sequence import SequenceCalls
from stageline.common.stream import Answer, Stream, Wanted, wanted_of
from stageline.common.waiting import RUN_TIMEOUT


class Calls(ABC):
    """A pipeline's calls. Timeouts are in seconds: 0 never waits, and None has no limit."""

    @abstractmethod
    def set_input(self, name: str, array: ArrayLike) -> None:
        """Copy an input for the following `run` calls. It stays set until it is replaced."""

    @abstractmethod
    def run(self, *, timeout: float | None = RUN_TIMEOUT) -> int:
        """Queue one request and return its id. `PipelineFull` always means: not accepted."""

    @abstractmethod
    def get_output(self, *, timeout: float | None = None) -> Result:
        """The oldest unread result of `run`. A failed request raises `StageError` in its place.

        A timeout keeps the result for the next call. With nothing pending and no timeout, this
        raises `NothingPending`.
        """

    @abstractmethod
    def infer(
        self, inputs: Inputs, *, timeout: float | None = None, outputs: Iterable[str] | None = None
    ) -> Result:
        """Run one request. The timeout covers the wait to enter too, and cancels the request.

        With `outputs`, it gives only those, from only the stages and inputs that they need.
        """

    @overload
    def stream(
        self,
        iterable: Iterable[Inputs],
        *,
        max_in_flight: int | None = None,
        outputs: Iterable[str] | None = None,
        latest: bool = False,
        return_errors: Literal[False] = False,
    ) -> Generator[Result, None, None]: ...
    @overload
    def stream(
        self,
        iterable: Iterable[Inputs],
        *,
        max_in_flight: int | None = None,
        outputs: Iterable[str] | None = None,
        latest: bool = False,
        return_errors: bool,
    ) -> Generator[Answer, None, None]: ...
    def stream(
        self,
        iterable: Iterable[Inputs],
        *,
        max_in_flight: int | None = None,
        outputs: Iterable[str] | None = None,
        latest: bool = False,
        return_errors: bool = False,
    ) -> Generator[Answer, None, None]:
        """Dicts in, results out in order, with the pipeline kept full.

        The source is read on a thread of its own, and each item is copied before the next is
        read. A failed request raises and ends the stream, or with `return_errors` is yielded in
        place. Closing the generator cancels its requests.

        With `latest`, the source is never held back, and of its items that have not started only
        the newest is kept. Each answer has its item's place in the source as `index`.
        """
        stream = self._stream(iterable, max_in_flight, wanted_of(outputs), latest)
        return stream.answers(return_errors)

    @abstractmethod
    def sequence(self) -> SequenceCalls:
        """Open a sequence of a pipeline with `state`. Raises `PipelineFull` if too many are."""

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0,
        top_p: float = 1,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
        timeout: float | None = None,
    ) -> Generator[Token, None, None]:
        """A language model's answer, token by token. Closing the generator frees the sequence.

        The prompt is text, token ids or messages. The timeout covers the whole answer.
        """
        settings = max_tokens, temperature, top_p, top_k, seed, stop, ignore_eos
        return self._generate(Question.of(prompt, *settings), timeout)

    @abstractmethod
    def stop(self, *, timeout: float | None = None) -> None:
        """Refuse new work, finish what was accepted, and end the workers.

        What is not done within `timeout` (default: `drain_timeout`) fails with `PipelineStopped`.
        Finished results stay readable. It is safe to call this again.
        """

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The pipeline's name, inputs, outputs and stages, ready for JSON."""

    @abstractmethod
    def metrics(self) -> str:
        """The metrics, in Prometheus's text format."""

    @abstractmethod
    def close(self) -> None:
        """Called on leaving a `with` block."""

    @abstractmethod
    def _stream(
        self, source: Iterable[Inputs], max_in_flight: int | None, wanted: Wanted, latest: bool
    ) -> Stream[Inputs, Any]:
        pass

    @abstractmethod
    def _generate(self, question: Question, timeout: float | None) -> Generator[Token, None, None]:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
