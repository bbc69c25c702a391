"""The `stageline.v1.Pipeline` service. A call has a thread, and blocks as a local caller does."""

import math
import secrets
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from stageline.common.arrays import Inputs
from stageline.common.errors import NotAllowed, PipelineStopped, SequenceExpired
from stageline.common.result import Result
from stageline.common.waiting import RUN_TIMEOUT, Wait, check_timeout
from stageline.pipeline.runtime.answers import generate
from stageline.pipeline.runtime.calls import infer
from stageline.pipeline.runtime.engine import Engine
from stageline.proto import pipeline_pb2 as pb
from stageline.proto import pipeline_pb2_grpc
from stageline.proto.generation import read_question, write_tokens
from stageline.proto.messages import read_tensors, write_description
from stageline.proto.writer import MAX_SHARED, MessageWriter
from stageline.server.budget import Budget
from stageline.server.gate import Context, Requests, until_sent, wait_for, wait_for_result
from stageline.server.kept import KeptCall
from stageline.server.sequences import Sequences
from stageline.server.sessions import Sessions
from stageline.server.stream import NativeStream

_FETCH_GAP = 2.0  # the time that the caller of Stop has for each of its results, past the timeout
_REQUESTS = "/Infer", "/InferEach", "/Run", "/ModelInfer", "/Generate"  # a refusal of these counts
_UNKNOWN = (
    "the sequence is unknown: it was closed, expired after `state.idle_timeout`, or ended with an "
    "earlier run of the server; open another"
)

Timed = pb.RunRequest | pb.GetOutputRequest | pb.InferRequest | pb.GenerateRequest | pb.StopRequest


@dataclass(frozen=True)
class Served:
    """A pipeline that has loaded, and what the server holds for its clients."""

    engine: Engine
    sessions: Sessions
    unsent: Budget  # the results that wait in streams
    sequences: Sequences
    triton_sequences: Sequences  # apart, since their ids are chosen by clients


class PipelineService(pipeline_pb2_grpc.PipelineServicer):
    """Stageline's own methods, which pipeline.proto describes."""

    def __init__(self, allow_stop: bool, max_message: int) -> None:
        self.served: Served | None = None  # None while the pipeline loads
        self._allow_stop = allow_stop
        self._max_message = max_message
        self._stoppers: dict[str, float] = {}  # the sessions that called Stop, and when it returned

    def is_ready(self) -> bool:
        return bool(self.served and self.served.engine.ready)

    def count_refusal(self, method: str) -> None:
        if self.served and method.endswith(_REQUESTS):
            self.served.engine.refusals.count()

    def deadline(self) -> float:
        """When to give up on the clients of a stopping pipeline."""
        assert self.served
        last_seen = [
            max(stopped, self.served.sessions.last_fetched(key))
            for key, stopped in self._stoppers.copy().items()
        ]
        return max([self.served.engine.drain_deadline, *(seen + _FETCH_GAP for seen in last_seen)])

    def SetInput(self, request: pb.SetInputRequest, context: Context) -> pb.SetInputResponse:
        sessions, inputs = self.loaded().sessions, read_tensors(request.inputs)
        if not request.session:
            return pb.SetInputResponse(session=sessions.open(inputs))
        with sessions.use(request.session, request.close) as session:
            if request.clear or request.close:
                session.clear()
            else:
                session.set_inputs(inputs)
        return pb.SetInputResponse(session=request.session)

    def Run(self, request: pb.RunRequest, context: Context) -> pb.RunResponse:
        with self.loaded().sessions.use(request.session) as session:
            wait = wait_for(context, _timeout(request, RUN_TIMEOUT))
            return pb.RunResponse(id=session.run(wait, request.tag))

    def GetOutput(self, request: pb.GetOutputRequest, context: Context) -> bytes:
        with until_sent(context) as held:
            session = held.enter_context(self.loaded().sessions.use(request.session))
            received = request.received if request.HasField("received") else None
            wait = wait_for(context, _timeout(request))
            lost = [range(max(1, each.first), each.last + 1) for each in request.lost_runs]
            result = session.get_output(wait, received, lost)
            return MessageWriter.of_result(result).join()

    def Infer(self, request: pb.InferRequest, context: Context) -> bytes:
        engine, wait = self.loaded().engine, wait_for_result(context, _timeout(request))
        with engine.refusals:
            inputs = read_tensors(request.inputs)
        return MessageWriter.of_result(self._infer(request, inputs, wait)).join()

    def InferEach(self, requests: Requests, context: Context) -> Iterator[bytes]:
        call = KeptCall(self.loaded().engine, requests, self._infer, self._max_message)
        return call.responses(context)

    def OpenSequence(
        self, request: pb.OpenSequenceRequest, context: Context
    ) -> pb.OpenSequenceResponse:
        self.loaded().sequences.open(id := secrets.token_urlsafe(16), wait_for(context))
        return pb.OpenSequenceResponse(sequence=id)

    def CloseSequences(
        self, request: pb.CloseSequencesRequest, context: Context
    ) -> pb.CloseSequencesResponse:
        for id in request.sequences:
            self.loaded().sequences.close(id)
        return pb.CloseSequencesResponse()

    def Generate(
        self, request: pb.GenerateRequest, context: Context
    ) -> Iterator[pb.GenerateResponse]:
        engine, wait = self.loaded().engine, wait_for_result(context, _timeout(request))
        with engine.refusals:
            question = read_question(request)
        with closing(generate(engine, question, wait)) as tokens:
            yield write_tokens([])
            for token in tokens:
                yield write_tokens([token])

    def Stream(self, requests: Requests, context: Context) -> Iterator[bytes]:
        served = self.loaded()
        stream = NativeStream(served.engine, requests, served.unsent, self._max_message)
        return stream.responses(context)

    def Stop(self, request: pb.StopRequest, context: Context) -> pb.StopResponse:
        engine = self.loaded().engine
        if not self._allow_stop:
            raise NotAllowed("this server refuses Stop; signal it, or set `server.allow_stop`")
        timeout = check_timeout(_timeout(request))
        self._stoppers[request.session] = math.inf
        engine.stop(timeout)
        self._stoppers[request.session] = time.monotonic() if request.session else 0
        return pb.StopResponse()

    def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        served = self.loaded()
        description = write_description(served.engine.describe())
        description.metrics = served.engine.metrics.text() if request.metrics else ""
        description.max_message = self._max_message
        description.max_shared = min(MAX_SHARED, self._max_message)
        description.takes_pieces = True
        return description

    def loaded(self) -> Served:
        if self.served is None:
            raise PipelineStopped("the pipeline is still loading; wait until it is ready")
        return self.served

    def _infer(self, request: pb.InferRequest, inputs: Inputs, wait: Wait) -> Result:
        served, sequence = self.loaded(), None
        if request.sequence and not (sequence := served.sequences.find(request.sequence)):
            served.engine.refusals.count()
            raise SequenceExpired(_UNKNOWN)
        follows = request.follows if request.HasField("follows") else None
        return infer(served.engine, inputs, wait, sequence, follows)


def _timeout(request: Timed, default: float | None = None) -> float | None:
    return request.timeout_seconds if request.HasField("timeout_seconds") else default
