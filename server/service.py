"""The `stageline.v1.Pipeline` service. A call has a thread, and blocks as a local caller does."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import grpc

from stageline.pipeline.calls import EngineStream, infer
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.supervisor import Supervisor
from stageline.proto import pipeline_pb2 as pb
from stageline.proto import pipeline_pb2_grpc, status
from stageline.proto.errors import NotAllowed, PipelineFull, PipelineStopped
from stageline.proto.messages import read_tensors, write_description, write_result
from stageline.proto.result import Result
from stageline.proto.waiting import RUN_TIMEOUT, Bell, Wait, check_timeout
from stageline.server.sessions import Sessions

MAX_CALLS = 512
_FETCH_GAP = 2.0  # the time that the caller of Stop has for each of its results, past the timeout

Context = grpc.ServicerContext
Timed = pb.RunRequest | pb.GetOutputRequest | pb.InferRequest | pb.StopRequest


@dataclass(frozen=True)
class Served:
    supervisor: Supervisor
    sessions: Sessions

    @property
    def engine(self) -> Engine:
        return self.supervisor.engine


class PipelineService(pipeline_pb2_grpc.PipelineServicer):
    def __init__(self, allow_stop: bool, max_message: int) -> None:
        self.served: Served | None = None  # None while the pipeline loads
        self.calls_ended = Bell()
        self._allow_stop = allow_stop
        self._max_message = max_message
        self._calls = 0
        self._lock = threading.Lock()
        self._stoppers: dict[str, float] = {}  # the sessions that called Stop, and when it returned

    def is_settled(self) -> bool:
        """Whether every client has all that it is owed."""
        return not self._calls and not (self.served and self.served.sessions.owe_results())

    def deadline(self) -> float:
        """When to give up on the clients of a stopping pipeline."""
        assert self.served
        last_seen = [
            max(stopped, self.served.sessions.last_fetched(key))
            for key, stopped in self._stoppers.copy().items()
        ]
        return max([self.served.engine.drain_deadline, *(seen + _FETCH_GAP for seen in last_seen)])

    def SetInput(self, request: pb.SetInputRequest, context: Context) -> pb.SetInputResponse:
        with self._call(context) as served:
            inputs = read_tensors(request.inputs)
            if request.session:
                with served.sessions.use(request.session) as session:
                    session.set_inputs(inputs)
                return pb.SetInputResponse(session=request.session)
            session = served.sessions.new()
            session.set_inputs(inputs)
            return pb.SetInputResponse(session=served.sessions.add(session))

    def Run(self, request: pb.RunRequest, context: Context) -> pb.RunResponse:
        with self._call(context) as served, served.sessions.use(request.session) as session:
            return pb.RunResponse(id=session.run(_wait(context, _timeout(request, RUN_TIMEOUT))))

    def GetOutput(self, request: pb.GetOutputRequest, context: Context) -> pb.Result:
        with self._call(context) as served, _until_sent(context) as held:
            session = held.enter_context(served.sessions.use(request.session))
            return write_result(pb.Result(), session.get_output(_wait(context, _timeout(request))))

    def Infer(self, request: pb.InferRequest, context: Context) -> pb.Result:
        with self._call(context) as served:
            wait = _wait(context, _timeout(request))
            with served.engine.admitting():
                inputs = read_tensors(request.inputs)
            return write_result(pb.Result(), infer(served.engine, inputs, wait))

    def Stream(
        self, requests: Iterator[pb.StreamRequest], context: Context
    ) -> Iterator[pb.StreamResponse]:
        with self._call(context) as served:
            stream = EngineStream(served.engine, requests, lambda each: read_tensors(each.inputs))
            if not context.add_callback(stream.abandon):
                return
            for answer in stream.answers(return_errors=True):
                response = pb.StreamResponse()
                if isinstance(answer, Result):
                    write_result(response.result, answer)
                else:
                    response.error.CopyFrom(status.write_error(answer))
                yield response

    def Stop(self, request: pb.StopRequest, context: Context) -> pb.StopResponse:
        with self._call(context) as served:
            if not self._allow_stop:
                raise NotAllowed("this server refuses Stop; signal it, or set `server.allow_stop`")
            timeout = check_timeout(_timeout(request))
            self._stoppers[request.session] = math.inf
            served.supervisor.stop(timeout)
            self._stoppers[request.session] = time.monotonic() if request.session else 0
            return pb.StopResponse()

    def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        with self._call(context) as served:
            description = write_description(served.supervisor.describe())
            description.metrics = served.engine.metrics.text() if request.metrics else ""
            description.max_message = self._max_message
            return description

    @contextmanager
    def _call(self, context: Context) -> Iterator[Served]:
        """Count a call while it lasts, and turn its error into a status."""
        try:
            with _until_sent(context) as held:
                held.callback(self._count, -1)
                if self._count(+1) > MAX_CALLS:
                    raise PipelineFull(f"the server has {MAX_CALLS} calls open; try again later")
                if self.served is None:
                    raise PipelineStopped("the pipeline is still loading; wait until it is ready")
                yield self.served
        except status.REPORTED as error:
            message = status.write_error(error)
            context.set_trailing_metadata(((status.ERROR_KEY, message.SerializeToString()),))
            context.abort(status.status_code(error), message.message)

    def _count(self, change: int) -> int:
        with self._lock:
            calls = self._calls = self._calls + change
        if not calls:
            self.calls_ended.ring()
        return calls


@contextmanager
def _until_sent(context: Context) -> Iterator[ExitStack]:
    """A stack that unwinds once the reply has left, which can be long after the block has ended."""
    stack = ExitStack()
    try:
        yield stack
    finally:
        if not context.add_callback(stack.close):
            stack.close()


def _timeout(request: Timed, default: float | None = None) -> float | None:
    return request.timeout_seconds if request.HasField("timeout_seconds") else default


def _wait(context: Context, timeout: float | None) -> Wait:
    """A wait that also ends when the call is cancelled, or its deadline or connection goes."""
    wait = Wait(timeout)
    if not context.add_callback(wait.abandon):
        wait.abandon()
    return wait
