"""`infer`, over InferEach calls that are kept from one request to the next.

Setting a gRPC call up costs about as much as a small request's whole way there and back.
"""

import atexit
import os
import queue
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from stageline.client.connection import Connection
from stageline.client.steps import Infer
from stageline.common.result import Result
from stageline.common.waiting import Bell, Wait, in_background
from stageline.proto.layouts import LayoutCache, next_result
from stageline.proto.pieces import cut

# The seconds for which a call takes requests. An idle one has a thread at each end, and a busy one
# stays with one server behind a load balancer.
LIFETIME = 0.5

_open: set["KeptCall"] = set()  # of every client
_ended = Bell()


class KeptCalls:
    """A client's idle calls. A caller takes one for itself, so none waits for another."""

    def __init__(self) -> None:
        self._idle = defaultdict[Connection, list[KeptCall]](list)

    def infer(self, request: Infer) -> Result:
        while True:
            call = self._take(request.connection)
            if (result := call.exchange(request)) is not None:
                self._idle[request.connection].append(call)
                return result

    def _take(self, connection: Connection) -> "KeptCall":
        try:
            while (call := self._idle[connection].pop()).expires < time.monotonic():
                pass
        except IndexError:
            return KeptCall(connection)
        return call


class KeptCall:
    """One InferEach call.

        caller --requests--> gRPC's thread for the call, in `_messages` --replies--> caller

    The caller touches nothing but the two queues, so Ctrl-C leaves none of gRPC's locks locked. A
    call that it leaves behind ends by itself.
    """

    def __init__(self, connection: Connection) -> None:
        self.expires = time.monotonic() + LIFETIME
        self._connection = connection
        self._requests: queue.SimpleQueue[Infer | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Result | Exception | None] = queue.SimpleQueue()
        self._layout = LayoutCache()
        self._call: Any = None
        self._failure: Exception | None = None  # on this side
        self._is_receiving = self._is_cancelled = self._has_answered = False

    def exchange(self, request: Infer) -> Result | None:
        """None if the call has ended, and the request has not run."""
        try:
            self._is_receiving = False
            if self._call:
                self._requests.put(request)
            else:
                in_background(partial(self._start, request))
            reply = self._replies.get(timeout=request.deadline)
            # gRPC drops `_messages` if a send fails, so the call's end is a reply too. It can
            # overtake the last result.
            if self._is_receiving and not isinstance(reply, Result):
                reply = self._replies.get()
        except BaseException as error:
            in_background(self._cancel)
            if isinstance(error, queue.Empty):
                raise self._connection.no_answer() from None
            raise
        if isinstance(reply, Exception):
            raise reply
        return reply

    def end(self) -> None:
        """After the request that it has, if any."""
        self.expires = 0
        self._requests.put(None)

    def _start(self, request: Infer) -> None:
        try:
            self._call = self._connection.stream("InferEach", self._messages())
        except Exception as error:
            self._replies.put(error)
            return
        self._requests.put(request)
        _open.add(self)
        self._call.add_done_callback(self._on_done)
        if self._is_cancelled:
            self._call.cancel()

    def _cancel(self) -> None:
        self._is_cancelled = True
        if self._call:
            self._call.cancel()

    def _messages(self) -> Iterator[bytes]:
        request = self._requests.get()
        with suppress(queue.Empty):
            while request:
                yield request.message
                yield from cut(request.apart)
                del request  # it has the caller's arrays
                self._is_receiving = True
                self._replies.put(self._receive())
                request = self._requests.get(timeout=max(0, self.expires - time.monotonic()))

    def _receive(self) -> Result | Exception | None:
        try:
            result = next_result(self._call, self._layout)
        except (grpc.RpcError, StopIteration):
            return self._outcome()
        except Exception as error:  # such as a lack of memory
            self._failure = error
            self._cancel()
            return error
        self._has_answered = True
        return result

    def _on_done(self, _: grpc.Call) -> None:
        self.end()
        self._replies.put(self._outcome())
        _open.discard(self)
        _ended.ring()

    def _outcome(self) -> Exception | None:
        """What the call's end means for a request that has no result."""
        if self._has_answered and self._call.code() is grpc.StatusCode.OK:
            return None
        return self._failure or self._connection.error_of(self._call)


def _end_all() -> None:
    """gRPC cannot prepare for a fork or an exit while a call is open."""
    for call in (calls := _open.copy()):
        call.end()
    Wait(LIFETIME).until(lambda: calls.isdisjoint(_open), _ended)


os.register_at_fork(before=_end_all, after_in_child=_open.clear)
atexit.register(_end_all)
