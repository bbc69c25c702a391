"""The order and flow control of `stream`, the same in one program and over gRPC."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

from stageline.proto.errors import InputError, PipelineStopped, StagelineError
from stageline.proto.result import Result

Item = TypeVar("Item")
Pending = TypeVar("Pending")
Answer = Result | StagelineError


def result_of(answer: Answer) -> Result:
    if isinstance(answer, Result):
        return answer
    raise answer


@dataclass(frozen=True)
class End:
    """No answers follow, because the source ran out or because of `error`."""

    error: BaseException | None = None


class Stream(ABC, Generic[Item, Pending]):
    """Items in, answers out in order.

        source --reader thread--> _submit --> owed --> _collect --caller's thread--> answers

    The source has a thread to itself, so that one which waits holds back no answer. At most
    `window` items have been read whose answers the caller has not finished with.
    """

    def __init__(self, source: Iterable[Item], window: int) -> None:
        if window < 1:
            raise InputError(f"max_in_flight must be 1 or more, not {window}")
        if isinstance(source, Mapping):
            raise InputError("stream() takes an iterable of dicts; for one dict, use infer()")
        self._source = iter(source)
        self._room = threading.Semaphore(window)
        self._owed: queue.SimpleQueue[Pending | InputError | End] = queue.SimpleQueue()
        self._closed = False

    @abstractmethod
    def _open(self) -> AbstractContextManager[None]:
        """Hold what the stream needs. Leaving cancels its requests and unblocks `_submit`."""

    @abstractmethod
    def _submit(self, item: Item) -> None:
        """Copy the item, send it on its way and put something to collect on `_owed`."""

    @abstractmethod
    def _collect(self, pending: Pending) -> Answer:
        """Wait for a request's result or error. Raising ends the stream."""

    def answers(self, return_errors: bool) -> Generator[Answer, None, None]:
        with self._open():
            threading.Thread(target=self._read, name="stageline-stream", daemon=True).start()
            try:
                yield from self._answers(return_errors)
            finally:
                self._closed = True
                self._room.release()

    def _answers(self, return_errors: bool) -> Iterator[Answer]:
        while not isinstance(owed := self._owed.get(), End):
            answer = owed if isinstance(owed, InputError) else self._collect(owed)
            if isinstance(answer, PipelineStopped):
                raise answer
            if isinstance(answer, StagelineError) and not return_errors:
                raise answer
            yield answer
            self._room.release()
        if owed.error:
            raise owed.error

    def _read(self) -> None:
        try:
            self._room.acquire()
            for item in self._source:
                try:
                    self._submit(item)
                except InputError as error:
                    self._owed.put(error)
                del item  # the wait for room can be long
                self._room.acquire()
                if self._closed:
                    return
        except BaseException as error:  # raised again in the caller's thread, in its turn
            self._owed.put(End(error))
        else:
            self._owed.put(End())
