"""A call that its client keeps, for one request after another."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from stageline.common.arrays import Inputs
from stageline.common.result import Result
from stageline.common.waiting import Wait
from stageline.pipeline.runtime.engine import Engine
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.layouts import LayoutCache
from stageline.proto.messages import parse, read_tensors
from stageline.proto.pieces import refuse_stray_piece
from stageline.proto.writer import MessageWriter
from stageline.server.gate import Context, Requests, wait_for_result

Infer = Callable[[pb.InferRequest, Inputs, Wait], Result]


class KeptCall:
    """The InferEach RPC. Its one thread reads a request, waits for the result and sends it."""

    def __init__(self, engine: Engine, requests: Requests, infer: Infer, max_message: int) -> None:
        self._engine, self._requests, self._infer = engine, requests, infer
        self._max_message = max_message
        self._layout = LayoutCache()
        self._rest = pb.InferRequest()  # all but the inputs, of the message that has that layout
        requests.waits_for_room = False

    def responses(self, context: Context) -> Iterator[bytes]:
        wait = wait_for_result(context, None)
        end, data = wait.deadline, self._requests.next_bytes()
        while data is not None:
            rest, inputs = self._read(data)
            wait.restart(rest.timeout_seconds if rest.HasField("timeout_seconds") else None)
            wait.deadline = min(wait.deadline, end)
            result = self._infer(rest, inputs, wait)
            yield from MessageWriter.of_result(result, in_pieces=True).messages()
            del data, inputs, result  # the next may be long in coming
            data = self._next()

    def _next(self) -> bytes | None:
        """A server that drains ends the call instead. A new one may reach another server."""
        data = None if self._engine.refusal else self._requests.next_after_idling()
        return None if self._engine.refusal else data

    def _read(self, data: bytes) -> tuple[pb.InferRequest, Inputs]:
        if views := self._layout.views(data):
            return self._rest, dict(zip(self._layout.names, views, strict=True))
        message: Any = parse(pb.InferRequest.FromString, data)
        refuse_stray_piece(message)
        gathered = self._requests.gather(message.inputs, self._max_message)
        with self._engine.refusals:
            inputs = read_tensors(message.inputs, gathered)
        message.ClearField("inputs")
        rest = pb.InferRequest.FromString(message.SerializeToString())  # which frees their memory
        write = partial(MessageWriter.of, rest, "inputs", inputs.items())
        if self._layout.store(write, inputs, inputs.values()):
            self._rest = rest
        return rest, inputs
