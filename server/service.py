"""The `stageline.v1.Pipeline` service. A call has a thread, and blocks as a local caller does."""

import secrets
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any
from urllib.parse import unquote

from stageline.common.arrays import Inputs
from stageline.common.errors import SequenceExpired
from stageline.common.result import Result
from stageline.common.waiting import RUN_TIMEOUT, Wait, check_timeout
from stageline.pipeline.runtime.answers import generate
from stageline.pipeline.runtime.calls import infer
from stageline.pipeline.runtime.metrics import as_text
from stageline.proto import pipeline_pb2 as pb
from stageline.proto import pipeline_pb2_grpc
from stageline.proto.generation import read_question, write_tokens
from stageline.proto.messages import read_tensors, write_description
from stageline.proto.status import PIPELINE_KEY
from stageline.proto.writer import MAX_SHARED, MessageWriter
from stageline.server.gate import Context, Requests, until_sent, wait_for, wait_for_result
from stageline.server.kept import KeptCall
from stageline.server.latest import LatestCall
from stageline.server.repository import Repository
from stageline.server.served import Served
from stageline.server.stream import NativeStream

_UNKNOWN = (
    "the sequence is unknown: it was closed, expired after `state.idle_timeout`, or ended with an "
    "earlier run of the server; open another"
)

Timed = pb.RunRequest | pb.GetOutputRequest | pb.InferRequest | pb.GenerateRequest | pb.StopRequest


class PipelineService(pipeline_pb2_grpc.PipelineServicer):
    """Stageline's own methods, which pipeline.proto describes."""

    def __init__(self, repository: Repository) -> None:
        self._repository, self._max_message = repository, repository.settings.max_message

    def SetInput(self, request: pb.SetInputRequest, context: Context) -> pb.SetInputResponse:
        sessions, inputs = self._served(context).sessions, read_tensors(request.inputs)
        if not request.session:
            return pb.SetInputResponse(session=sessions.open(inputs))
        with sessions.use(request.session, request.close) as session:
            if request.clear or request.close:
                session.clear()
            else:
                session.set_inputs(inputs)
        return pb.SetInputResponse(session=request.session)

    def Run(self, request: pb.RunRequest, context: Context) -> pb.RunResponse:
        with self._served(context).sessions.use(request.session) as session:
            wait = wait_for(context, _timeout(request, RUN_TIMEOUT))
            return pb.RunResponse(id=session.run(wait, request.tag))

    def GetOutput(self, request: pb.GetOutputRequest, context: Context) -> bytes:
        with until_sent(context) as held:
            session = held.enter_context(self._served(context).sessions.use(request.session))
            received = request.received if request.HasField("received") else None
            wait = wait_for(context, _timeout(request))
            lost = [range(max(1, each.first), each.last + 1) for each in request.lost_runs]
            result = session.get_output(wait, received, lost)
            return MessageWriter.of_result(result).join()

    def Infer(self, request: pb.InferRequest, context: Context) -> bytes:
        served, wait = self._served(context), wait_for_result(context, _timeout(request))
        with served.engine.refusals:
            inputs = read_tensors(request.inputs)
        return MessageWriter.of_result(_infer(served, request, inputs, wait)).join()

    def InferEach(self, requests: Requests, context: Context) -> Iterator[bytes]:
        served = self._served(context)
        call = KeptCall(served.engine, requests, partial(_infer, served), self._max_message)
        return call.responses(context)

    def OpenSequence(
        self, request: pb.OpenSequenceRequest, context: Context
    ) -> pb.OpenSequenceResponse:
        self._served(context).sequences.open(id := secrets.token_urlsafe(16), wait_for(context))
        return pb.OpenSequenceResponse(sequence=id)

    def CloseSequences(
        self, request: pb.CloseSequencesRequest, context: Context
    ) -> pb.CloseSequencesResponse:
        for id in request.sequences:
            self._served(context).sequences.close(id)
        return pb.CloseSequencesResponse()

    def Generate(
        self, request: pb.GenerateRequest, context: Context
    ) -> Iterator[pb.GenerateResponse]:
        engine, wait = self._served(context).engine, wait_for_result(context, _timeout(request))
        with engine.refusals:
            question = read_question(request)
        with closing(generate(engine, question, wait)) as tokens:
            yield write_tokens([])
            for token in tokens:
                yield write_tokens([token])

    def Stream(self, requests: Requests, context: Context) -> Iterator[bytes]:
        return NativeStream(self._served(context), requests, self._max_message).responses(context)

    def StreamLatest(self, requests: Requests, context: Context) -> Iterator[bytes]:
        return LatestCall(self._served(context), requests).responses(context)

    def Stop(self, request: pb.StopRequest, context: Context) -> pb.StopResponse:
        served = self._served(context)
        self._repository.check_allowed("Stop")
        served.stop(check_timeout(_timeout(request)), request.session)
        return pb.StopResponse()

    def Reload(self, request: pb.ReloadRequest, context: Context) -> pb.ReloadResponse:
        self._repository.reload(_name_in(context))
        return pb.ReloadResponse()

    def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        served = self._served(context)
        description = write_description(served.engine.describe())
        description.metrics = as_text(served.engine.collect) if request.metrics else ""
        description.max_message = self._max_message
        description.max_shared = min(MAX_SHARED, self._max_message)
        description.takes_pieces = True
        description.refusal = served.engine.refusal or ""
        return description

    def _served(self, context: Context) -> Served:
        return self._repository.find(_name_in(context))


def _name_in(context: Context) -> str | None:
    metadata: Any = context.invocation_metadata()
    return unquote(name) if (name := dict(metadata).get(PIPELINE_KEY)) else None


def _infer(served: Served, request: pb.InferRequest, inputs: Inputs, wait: Wait) -> Result:
    sequence = None
    if request.sequence and not (sequence := served.sequences.find(request.sequence)):
        served.engine.refusals.count()
        raise SequenceExpired(_UNKNOWN)
    follows = request.follows if request.HasField("follows") else None
    return infer(served.engine, inputs, wait, sequence, follows, tuple(request.outputs) or None)


def _timeout(request: Timed, default: float | None = None) -> float | None:
    return request.timeout_seconds if request.HasField("timeout_seconds") else default
