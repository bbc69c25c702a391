"""The order and flow control of `stream`, the same in one program and over gRPC."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import Generic, TypeVar

from stageline.common.arrays import size_of
from stageline.common.errors import InputError, PipelineStopped, StagelineError
from stageline.common.result import Result
from stageline.common.waiting import Wait

Item = TypeVar("Item")
Pending = TypeVar("Pending")
Answer = Result | StagelineError
Wanted = tuple[str, ...] | None  # outputs by name; None: all of them

_OVERHEAD = 1024  # bytes that count for every answer, so that tiny ones and errors are bounded too


def answer_size(answer: Answer | None) -> int:
    return _OVERHEAD + size_of(answer if isinstance(answer, Result) else ())


def result_of(answer: Answer) -> Result:
    if isinstance(answer, Result):
        return answer
    raise answer


def wanted_of(outputs: Iterable[str] | None) -> Wanted:
    if outputs is None:
        return None
    wanted = tuple(outputs) if isinstance(outputs, Iterable) else (outputs,)
    if not wanted or not all(isinstance(each, str) for each in wanted):
        raise InputError(f"`outputs` takes a list of one or more names, not {outputs!r:.60}")
    return (outputs,) if isinstance(outputs, str) else tuple(dict.fromkeys(wanted))


def check_source(source: Iterable[Item]) -> Iterable[Item]:
    if isinstance(source, Mapping):
        raise InputError("stream() takes an iterable of dicts; for one dict, use infer()")
    return source


@dataclass(frozen=True)
class End:
    """The mark that no answers follow, because the source ran out or because of `error`."""

    error: BaseException | None = None


class Stream(ABC, Generic[Item, Pending]):
    """A run of requests, with items going in and answers coming out in order.

        source --reader thread--> _submit --> owed --> _collect --caller's thread--> answers

    The source has a thread to itself, so that one which waits holds back no answer. At most
    `window` items have been read whose answers the caller has not finished with.
    """

    def __init__(self, source: Iterable[Item], window: int) -> None:
        if window < 1:
            raise InputError(f"max_in_flight must be 1 or more, not {window}")
        self._source = iter(check_source(source))
        self._window = window
        self._owed: deque[Pending | InputError | End] = deque()
        self._taken = self._done = 0  # items, each counted by one thread
        self._reading, self._collecting = Wait(), Wait()

    @abstractmethod
    def _open(self) -> AbstractContextManager[None]:
        """Hold what the stream needs while it is read."""

    @abstractmethod
    def abandon(self) -> None:
        """Cancel its requests and unblock `_submit`. Any thread may do so, at any moment, again."""

    @abstractmethod
    def _submit(self, item: Item) -> None:
        """Copy the item, send it on its way and put something to collect on `_owed`."""

    @abstractmethod
    def _is_due(self, pending: Pending) -> bool:
        """Whether to collect it now. Wake `_collecting` when that changes."""

    @abstractmethod
    def _collect(self, pending: Pending) -> Answer:
        """A request's result or error. Raising ends the stream."""

    def answers(self, return_errors: bool) -> Generator[Answer, None, None]:
        try:
            with self._open(), closing(self):
                threading.Thread(target=self._read, name="stageline-stream", daemon=True).start()
                yield from self._answers(return_errors)
        finally:
            self.close()  # again, since Ctrl-C can cut the first time short

    def close(self) -> None:
        self._reading.abandon()
        self.abandon()

    def _owe(self, owed: Pending | InputError | End) -> None:
        self._owed.append(owed)
        self._collecting.wake()

    def _can_go_on(self) -> bool:
        owed = self._owed
        return bool(owed) and (isinstance(owed[0], (InputError, End)) or self._is_due(owed[0]))

    def _has_room(self) -> bool:
        return self._taken - self._done < self._window

    def _on_finished(self) -> None:
        """The caller is done with an answer."""
        self._reading.wake()

    def _flush(self) -> None:
        """Return once all that the source has given is owed, or dropped."""

    def _answers(self, return_errors: bool) -> Iterator[Answer]:
        while True:
            if not self._can_go_on():
                self._collecting.until(self._can_go_on)
            if isinstance(owed := self._owed.popleft(), End):
                break
            answer = owed if isinstance(owed, InputError) else self._collect(owed)
            if answer.index is None:
                answer.index = self._done
            if isinstance(answer, PipelineStopped if return_errors else StagelineError):
                raise answer
            yield answer
            self._done += 1
            self._on_finished()
        if owed.error:
            raise owed.error

    def _read(self) -> None:
        end = End()
        try:
            for item in self._source:
                try:
                    self._submit(item)
                except InputError as error:
                    self._owe(error)
                del item  # the wait for room can be long
                self._taken += 1
                if not self._reading.until(self._has_room):
                    return
        except BaseException as error:  # raised again in the caller's thread, in its turn
            end = End(error)
        self._flush()
        self._owe(end)
