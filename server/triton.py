"""Triton's sequences, whose clients choose the ids and mark the first and the last request."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stageline.common.arrays import Inputs, size_of
from stageline.common.errors import InputError, PipelineFull, SequenceExpired
from stageline.common.result import Result
from stageline.common.waiting import Wait
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.runtime.calls import enter, infer
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.state import CLOSED, StateSequence
from stageline.proto.kserve import Message, Parameters, read_parameters, read_sequence
from stageline.server.served import Served
from stageline.server.stream import ServedStream

_START = "set `sequence_start` (the START flag) on the first request of a sequence"


def plan_for(served: Served, parameters: Parameters) -> Plan:
    """A sequence stays with its own through a reload, even one to a pipeline without `state`."""
    id = None if parameters.get("sequence_start") else parameters.get("sequence_id")
    found = served.triton_sequences.find(id) if isinstance(id, int | str) else None
    return found.version.plan if found and str(found.ended) != CLOSED else served.engine.plan


def infer_in_sequence(served: Served, parameters: Parameters, inputs: Inputs, wait: Wait) -> Result:
    with ExitStack() as stack:
        with served.engine.refusals:
            sequence = stack.enter_context(_sequence_of(parameters, inputs, served, wait))
        return infer(served.engine, inputs, wait, sequence)


class SequenceStream(ServedStream):
    """A stream of requests in any number of sequences, which run side by side, or in none."""

    def _enter(self, item: Message) -> None:
        if not plan_for(self._served, parameters := read_parameters(item)).state:
            return super()._enter(item)
        with self._engine.refusals:
            inputs, _ = self._unpack(item)
            while True:
                earlier = self._unanswered.copy()
                try:
                    return self._enter_sequence(parameters, inputs)
                except PipelineFull as error:
                    if not self._await_place(earlier):
                        raise InputError(error) from error  # it fails the request, not the stream

    def _enter_sequence(self, parameters: Parameters, inputs: Inputs) -> None:
        with _sequence_of(parameters, inputs, self._served, self._entering) as sequence:
            arrays = sequence.version.signature.check_all(inputs)
            request = Request(arrays, self._on_answer, self._on_accept, sequence=sequence)
            request.tag = size_of(arrays)
            enter(self._engine, request, sequence.version, self._entering)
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
        if request.sequence:
            self._unsent.remove(request.tag)


@contextmanager
def _sequence_of(
    parameters: Parameters, inputs: Inputs, served: Served, wait: Wait
) -> Iterator[StateSequence]:
    """Start the request's sequence before the block, and end it after, if the request says so."""
    id, start, end = read_sequence(parameters)
    sequences = served.triton_sequences
    found = None if start else sequences.find(id)
    (found or served.engine).version.signature.check_all(inputs)  # wrong ones start and end nothing
    if not (sequence := sequences.open(id, wait) if start else found):
        raise InputError(f"sequence {id!r} has not been started, or ended long ago; {_START}")
    try:
        yield sequence
    except SequenceExpired as error:  # Triton's clients expect INVALID_ARGUMENT
        cause = "it has had its `sequence_end`" if str(error) == CLOSED else error
        raise InputError(f"sequence {id!r} is over: {cause}; {_START}") from error
    finally:
        if end:
            sequence.close()
