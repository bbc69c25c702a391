"""Triton's sequences, whose clients choose the ids and mark the first and the last request."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from stageline.common.arrays import Array, Inputs, size_of
from stageline.common.errors import InputError, PipelineFull, SequenceExpired
from stageline.common.result import Result
from stageline.common.waiting import Wait
from stageline.pipeline.runtime.calls import enter, infer
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.state import CLOSED, StateSequence
from stageline.proto.kserve import Message, read_sequence
from stageline.server.gate import Requests
from stageline.server.service import Served
from stageline.server.stream import ServedStream

_START = "set `sequence_start` (the START flag) on the first request of a sequence"


def infer_in_sequence(served: Served, message: Message, inputs: Inputs, wait: Wait) -> Result:
    with ExitStack() as stack:
        with served.engine.refusals:
            served.engine.signature.check_all(inputs)  # so that wrong ones start and end nothing
            sequence = stack.enter_context(_sequence_of(message, served, wait))
        return infer(served.engine, inputs, wait, sequence)


class SequenceStream(ServedStream):
    """A stream of requests in any number of sequences, which run side by side."""

    def __init__(
        self, served: Served, messages: Requests, unpack: Callable[[Message], Inputs]
    ) -> None:
        super().__init__(served.engine, messages, unpack, served.unsent)
        self._served = served

    def _enter(self, item: Message) -> None:
        with self._engine.refusals:
            inputs = self._engine.signature.check_all(self._unpack(item))
            while True:
                earlier = self._unanswered.copy()
                try:
                    return self._enter_sequence(item, inputs)
                except PipelineFull as error:
                    if not self._await_place(earlier):
                        raise InputError(error) from error  # it fails the request, not the stream

    def _enter_sequence(self, message: Message, inputs: list[Array]) -> None:
        with _sequence_of(message, self._served, self._entering) as sequence:
            request = Request(inputs, self._on_answer, self._on_accept, sequence=sequence)
            request.tag = size_of(inputs)
            enter(self._engine, request, self._entering)
        if self._entering.abandoned:
            self._engine.cancel(request)

    def _await_place(self, requests: set[Request]) -> bool:
        """A sequence that has ended keeps its place until its last requests have run."""
        last = [each for each in requests if each.sequence and each.sequence.ended]
        return bool(last) and self._entering.until(
            lambda: any(each.answer is not None for each in last), self._unsent.freed
        )

    def _on_accept(self, request: Request) -> None:
        # It is accepted without waiting for room, so only the stream's budget bounds its inputs.
        self._unsent.add(request.tag)
        super()._on_accept(request)

    def _on_answer(self, request: Request) -> None:
        super()._on_answer(request)
        self._unsent.remove(request.tag)


@contextmanager
def _sequence_of(message: Message, served: Served, wait: Wait) -> Iterator[StateSequence]:
    """Start the request's sequence before the block, and end it after, if the request says so."""
    id, start, end = read_sequence(message)
    sequences = served.triton_sequences
    if not (sequence := sequences.open(id, wait) if start else sequences.find(id)):
        raise InputError(f"sequence {id!r} has not been started, or ended long ago; {_START}")
    try:
        yield sequence
    except SequenceExpired as error:  # Triton's clients expect INVALID_ARGUMENT
        cause = "it has had its `sequence_end`" if str(error) == CLOSED else error
        raise InputError(f"sequence {id!r} is over: {cause}; {_START}") from error
    finally:
        if end:
            sequence.close()
