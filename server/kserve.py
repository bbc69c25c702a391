"""The KServe v2 inference service, with the calls that Triton's clients expect beside it."""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from stageline.common.errors import InputError, NotFound, StagelineError
from stageline.common.stream import result_of
from stageline.pipeline.runtime.calls import Order
from stageline.proto.kserve import (
    SERVICE,
    Message,
    read_inputs,
    read_parameters,
    read_wanted,
    write_outputs,
)
from stageline.server import models
from stageline.server.gate import Context, Requests, wait_for_result
from stageline.server.repository import Entry, Repository
from stageline.server.served import Served
from stageline.server.triton import SequenceStream, plan_for

_RESPONSES: dict[str, Any] = {
    method.name: GetMessageClass(method.output_type) for method in SERVICE.methods
}


class KServeService:
    """KServe's methods, which kserve.proto describes."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def add_to(self, server: grpc.Server) -> None:
        handlers: dict[str, Any] = {}
        for method in SERVICE.methods:
            wrap: Any = grpc.unary_unary_rpc_method_handler
            wrap = grpc.stream_stream_rpc_method_handler if method.server_streaming else wrap
            reads, writes = GetMessageClass(method.input_type), _RESPONSES[method.name]
            call = getattr(self, method.name)
            handlers[method.name] = wrap(call, reads.FromString, writes.SerializeToString)
        server.add_registered_method_handlers(SERVICE.full_name, handlers)

    def ServerLive(self, request: Message, context: Context) -> Message:
        return _RESPONSES["ServerLive"](live=True)

    def ServerReady(self, request: Message, context: Context) -> Message:
        return _RESPONSES["ServerReady"](ready=self._repository.is_ready)

    def ModelReady(self, request: Message, context: Context) -> Message:
        try:
            ready = models.find(self._repository, request.name, request.version).is_ready
        except NotFound:
            ready = False
        return _RESPONSES["ModelReady"](ready=ready)

    def ServerMetadata(self, request: Message, context: Context) -> Message:
        return _RESPONSES["ServerMetadata"](**models.server_metadata())

    def ModelMetadata(self, request: Message, context: Context) -> Message:
        served = models.find(self._repository, request.name, request.version).loaded()
        return _RESPONSES["ModelMetadata"](**models.metadata(served.engine.plan))

    def ModelConfig(self, request: Message, context: Context) -> Message:
        served = models.find(self._repository, request.name, request.version).loaded()
        return _RESPONSES["ModelConfig"](config=models.config(served))

    def ModelStatistics(self, request: Message, context: Context) -> Message:
        statistics = models.statistics(self._repository, request.name, request.version)
        return _RESPONSES["ModelStatistics"](**statistics)

    def RepositoryIndex(self, request: Message, context: Context) -> Message:
        return _RESPONSES["RepositoryIndex"](models=models.index(self._repository, request.ready))

    def RepositoryModelLoad(self, request: Message, context: Context) -> Message:
        models.load(self._repository, request.model_name, request.parameters)
        return _RESPONSES["RepositoryModelLoad"]()

    def ModelInfer(self, request: Message, context: Context) -> Message:
        served = self._entry_of(request).loaded()
        with served.engine.refusals:
            wanted, parameters = read_wanted(request), read_parameters(request)
            inputs = models.checked(plan_for(served, parameters), read_inputs(request), wanted)
        wait = wait_for_result(context, None)
        result = models.run(served, inputs, wanted, parameters, wait)
        response = _RESPONSES["ModelInfer"](
            model_name=request.model_name, model_version=models.VERSION, id=request.id
        )
        write_outputs(response, result, wanted)
        return response

    def ModelStreamInfer(self, requests: Requests, context: Context) -> Iterator[Message]:
        """A stream stays with the first model that it names."""
        if len(self._repository.entries) == 1:
            yield from self._stream(self._repository.find(None), requests, requests, context)
            return
        for first in requests:
            try:
                served = self._entry_of(first).loaded()
            except StagelineError as error:
                yield _stream_response(first.model_name, first.id, error_message=str(error))
            else:
                yield from self._stream(served, requests, chain([first], requests), context)
                return

    def _stream(
        self, served: Served, requests: Requests, messages: Iterator[Message], context: Context
    ) -> Iterator[Message]:
        name, asked = served.engine.plan.name, deque[tuple[str, list[str]]]()

        def unpack(request: Message) -> Order:
            wanted: list[str] = []
            asked.append((request.id, wanted))  # first, since it gets an answer in any case
            if self._entry_of(request).name != name:
                raise InputError(f"this stream is for {name!r}; open another for each model")
            wanted += read_wanted(request)
            plan = plan_for(served, read_parameters(request))
            return models.checked(plan, read_inputs(request), wanted), tuple(wanted) or None

        for answer in SequenceStream(served, requests, messages, unpack).serve(context):
            id, wanted = asked.popleft()
            response = _stream_response(name, id)
            try:
                write_outputs(response.infer_response, result_of(answer), wanted)
            except StagelineError as error:
                response.error_message = str(error)
            yield response

    def _entry_of(self, request: Message) -> Entry:
        return models.find(self._repository, request.model_name, request.model_version)


def _stream_response(name: str, id: str, error_message: str = "") -> Message:
    response = _RESPONSES["ModelStreamInfer"](error_message=error_message)
    inner = response.infer_response
    inner.model_name, inner.model_version, inner.id = name, models.VERSION, id
    inner.parameters["triton_final_response"].bool_param = True
    return response
