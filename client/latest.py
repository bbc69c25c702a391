"""`stream(latest=True)`, over the StreamLatest RPC."""

import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import grpc

from stageline.client.servers import Servers
from stageline.client.streamcall import StreamCall
from stageline.common.arrays import Inputs, as_arrays
from stageline.common.errors import InputError
from stageline.common.stream import Answer, End, Wanted
from stageline.common.waiting import Wait
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.layouts import read_answer
from stageline.proto.writer import MessageWriter

_ON_THE_WAY = 4  # items that may have left and not yet arrived
_LARGE = 1 << 20  # larger ones go one at a time, since they would only wait for each other


class _Newest(NamedTuple):
    """An item that has not been sent."""

    number: int
    message: bytes
    error: InputError | None = None  # then an empty request holds its place among the answers


class RemoteLatestStream(StreamCall[Answer]):
    """A stream that drops items at both ends: here for a slow link or caller, and on the server.

    source --reader--> newest --gRPC's thread--> server --receiver--> owed --> answers
    """

    def __init__(
        self, servers: Servers, source: Iterable[Inputs], max_in_flight: int | None, wanted: Wanted
    ) -> None:
        super().__init__(servers, source, sys.maxsize if max_in_flight is None else max_in_flight)
        self._wanted = wanted
        self._newest: deque[_Newest] = deque(maxlen=1)
        self._on_the_way: deque[int] = deque()
        # Until it or a later one is answered: each item that was sent, and what is wrong with it.
        self._unanswered: deque[tuple[int, InputError | None]] = deque()
        self._answered = 0
        self._ending = Wait()
        self._has_read_all = self._has_received_all = False

    def _end_waits(self) -> None:
        self._ending.abandon()
        self._owe(End())

    def _begin_call(self) -> None:
        self._call = self._connection.stream("StreamLatest", self._messages())
        threading.Thread(target=self._receive, name="stageline-stream", daemon=True).start()

    def _has_room(self) -> bool:
        return True

    def _submit(self, item: Inputs) -> None:
        rest = pb.LatestRequest(outputs=self._wanted, index=self._taken)
        try:
            writer = MessageWriter.of(rest, "inputs", as_arrays(item).items())
            self._check_size(writer.size)
            self._newest.append(_Newest(self._taken, writer.join()))
        except InputError as error:
            self._newest.append(_Newest(self._taken, rest.SerializeToString(), error))
        self._sending.wake()

    def _flush(self) -> None:
        self._has_read_all = True
        self._sending.wake()
        self._ending.until(lambda: self._has_received_all)

    def _messages(self) -> Iterator[bytes]:
        def may_go_on() -> bool:
            has_read_all = self._has_read_all  # first: if so, `_newest` gets no more
            if not self._newest:
                return has_read_all
            most = 1 if len(self._newest[0].message) > _LARGE else _ON_THE_WAY
            in_flight = len(self._unanswered) + self._answered - self._done
            return len(self._on_the_way) < most and in_flight < self._window and not self._owed

        while self._sending.until(may_go_on) and self._newest:
            newest = self._newest.pop()
            self._on_the_way.append(newest.number)
            self._unanswered.append((newest.number, newest.error))
            yield newest.message

    def _receive(self) -> None:
        try:
            for response in map(pb.LatestResponse.FromString, self._call):
                if response.WhichOneof("answer"):
                    self._owe(self._answer_in(response))
                while self._on_the_way and self._on_the_way[0] <= response.index:
                    self._on_the_way.popleft()
                self._sending.wake()
        except grpc.RpcError as failure:
            self._owe(End(self._connection.error_of(failure)))
        except Exception as error:  # such as a lack of memory
            self._owe(End(error))
        self._has_received_all = True
        self._ending.wake()

    def _answer_in(self, response: pb.LatestResponse) -> Answer:
        answer = read_answer(response)
        self._answered += 1
        while self._unanswered[0][0] < response.index:
            self._unanswered.popleft()
        answer = self._unanswered.popleft()[1] or answer
        answer.index = response.index
        return answer

    def _is_due(self, pending: Answer) -> bool:
        return True

    def _collect(self, pending: Answer) -> Answer:
        self._sending.wake()
        return pending

    def _on_finished(self) -> None:
        self._sending.wake()
