"""The calls of a sequence, the same in one program and over gRPC."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from typing import Literal, Self, overload

from stageline.common.arrays import Inputs
from stageline.common.errors import InputError, StageError
from stageline.common.result import Result
from stageline.common.stream import Answer, check_source

BUSY = "the request had no result in time, as it waited for others of its sequence"


class SequenceCalls(ABC):
    """Requests that share one state, and run in order. One that fails leaves it as it was."""

    @abstractmethod
    def infer(self, inputs: Inputs, *, timeout: float | None = None) -> Result:
        """Run the sequence's next request. The timeout cancels it."""

    @overload
    def stream(
        self, iterable: Iterable[Inputs], *, return_errors: Literal[False] = False
    ) -> Generator[Result, None, None]: ...
    @overload
    def stream(
        self, iterable: Iterable[Inputs], *, return_errors: bool
    ) -> Generator[Answer, None, None]: ...
    def stream(
        self, iterable: Iterable[Inputs], *, return_errors: bool = False
    ) -> Generator[Answer, None, None]:
        """Dicts in, results out in order.

        Nothing is read ahead, so wherever the stream ends, the state is that of its last result.
        """
        return self._answers(iter(check_source(iterable)), return_errors)

    @abstractmethod
    def close(self) -> None:
        """Free the state. Called on leaving a `with` block."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answers(
        self, source: Iterator[Inputs], return_errors: bool
    ) -> Generator[Answer, None, None]:
        for index, inputs in enumerate(source):
            try:
                answer: Answer = self.infer(inputs)
            except (InputError, StageError) as error:
                if not return_errors:
                    raise
                answer = error
            answer.index = index
            yield answer
