"""The StreamLatest RPC."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from stageline.common.errors import PipelineFull
from stageline.common.result import Result
from stageline.common.stream import Answer
from stageline.pipeline.runtime.calls import Order
from stageline.pipeline.runtime.latest import LatestStream
from stageline.pipeline.runtime.request import Request
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.messages import read_tensors
from stageline.proto.writer import MessageWriter
from stageline.server.gate import Context, Requests
from stageline.server.served import Served
from stageline.server.stream import ServedStream

_FULL = "too many bytes are waiting in streams; try again or raise `server.max_buffered`"


class LatestCall(ServedStream, LatestStream[Any]):
    """A client's `LatestStream`, which also tells the client which item has arrived last.

    That notice goes ahead of the waiting answers. One is owed at a time, and covers earlier items.
    """

    def __init__(self, served: Served, messages: Requests) -> None:
        super().__init__(served, messages, messages, _unpack)
        self._kept = served.unsent.share()  # the newest item
        self._arrived, self._notice = 0, Request((), lambda _: None, answer=Result(0, (), ()))
        self._owes_notice = False

    def responses(self, context: Context) -> Iterator[bytes]:
        with closing(self._kept):
            for answer in self.serve(context):
                index = pb.LatestResponse(index=answer.index).SerializeToString()
                if answer is self._notice.answer:
                    yield index
                else:  # the two responses have the same numbers for an answer's fields
                    yield MessageWriter.of_response(answer, shared=False).prepend(index).join()

    def _index_of(self, item: pb.LatestRequest) -> int:
        return item.index

    def _enter(self, item: pb.LatestRequest) -> None:
        self._kept.remove(self._kept.held)
        if not self._kept.take(self._requests.size):
            raise PipelineFull(_FULL)
        super()._enter(item)
        self._arrived = item.index
        if not self._owes_notice:
            self._owes_notice = True
            self._owed.appendleft(self._notice)
            self._collecting.wake()

    def _collect(self, pending: Request) -> Answer:
        if pending is not self._notice:
            return super()._collect(pending)
        assert pending.answer is not None
        self._owes_notice = False  # first, so that no later arrival goes without
        pending.answer.index = self._arrived
        self._done -= 1  # it is no item's answer
        return pending.answer


def _unpack(item: pb.LatestRequest) -> Order:
    return read_tensors(item.inputs), tuple(item.outputs) or None
