"""The KServe v2 inference service, with the calls that Triton's clients expect beside it."""

from collections import deque
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from stageline.common.arrays import Inputs
from stageline.common.errors import InputError, StagelineError
from stageline.common.stream import result_of
from stageline.pipeline.core.plan import Plan, TensorSpec
from stageline.pipeline.runtime.calls import infer
from stageline.pipeline.stages.stage import PHASES
from stageline.proto.kserve import (
    DATATYPES,
    SCALAR,
    SERVICE,
    Message,
    read_inputs,
    read_wanted,
    write_outputs,
)
from stageline.server.gate import Context, Requests, wait_for_result
from stageline.server.service import PipelineService
from stageline.server.stream import ServedStream
from stageline.server.triton import SequenceStream, infer_in_sequence

_VERSION, _PLATFORM = "1", "stageline"
_RESPONSES: dict[str, Any] = {
    method.name: GetMessageClass(method.output_type) for method in SERVICE.methods
}


class KServeService:
    """KServe's methods, on the pipeline that the native service has."""

    def __init__(self, native: PipelineService) -> None:
        self._native = native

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
        return _RESPONSES["ServerReady"](ready=self._native.is_ready())

    def ModelReady(self, request: Message, context: Context) -> Message:
        served = self._native.served
        known = served and not _unknown(served.engine.plan, request.name, request.version)
        return _RESPONSES["ModelReady"](ready=bool(known) and self._native.is_ready())

    def ServerMetadata(self, request: Message, context: Context) -> Message:
        return _RESPONSES["ServerMetadata"](
            name="stageline",
            version=version("stageline"),
            extensions=["model_configuration", "statistics", "sequence", "sequence(string_id)"],
        )

    def ModelMetadata(self, request: Message, context: Context) -> Message:
        plan = self._find(request.name, request.version, context)
        inputs, outputs = (
            [
                {"name": x.name, "datatype": DATATYPES[x.dtype], "shape": _dims(x, plan)}
                for x in specs
            ]
            for specs in (plan.given, plan.returned)
        )
        return _RESPONSES["ModelMetadata"](
            name=plan.name, versions=[_VERSION], platform=_PLATFORM, inputs=inputs, outputs=outputs
        )

    def ModelConfig(self, request: Message, context: Context) -> Message:
        plan = self._find(request.name, request.version, context)
        config: dict[str, Any] = {"name": plan.name, "platform": _PLATFORM, "backend": _PLATFORM}
        for key, specs in ("input", plan.given), ("output", plan.returned):
            types = (f"TYPE_{DATATYPES[x.dtype]}".replace("BYTES", "STRING") for x in specs)
            config[key] = [
                {"name": x.name, "data_type": kind, "dims": _dims(x, plan)}
                for x, kind in zip(specs, types, strict=True)
            ]
        if state := self._native.loaded().engine.describe().get("state"):
            idle = round(min(1e6 * state["idle_timeout"], 2**63))
            config["sequence_batching"] = {"max_sequence_idle_microseconds": idle}
        return _RESPONSES["ModelConfig"](config=config)

    def ModelStatistics(self, request: Message, context: Context) -> Message:
        engine = self._native.loaded().engine
        plan = self._find(request.name or engine.plan.name, request.version, context)
        metrics = engine.metrics
        ok = metrics.requests["ok"]
        wait, compute, copy = (metrics.seconds(phase) for phase in PHASES)
        seconds = {"success": metrics.request.sum, "queue": wait, "compute_input": copy}
        seconds |= {"compute_infer": compute, "compute_output": 0}
        durations = {name: {"count": ok, "ns": round(1e9 * each)} for name, each in seconds.items()}
        statistics = {
            "name": plan.name,
            "version": _VERSION,
            "inference_count": ok,
            "execution_count": sum(metrics.stages[-1].runs.values()),
            "inference_stats": durations | {"fail": {"count": sum(metrics.requests.values()) - ok}},
        }
        return _RESPONSES["ModelStatistics"](model_stats=[statistics])

    def ModelInfer(self, request: Message, context: Context) -> Message:
        plan = self._find(request.model_name, request.model_version, context)
        served, timeout = self._native.loaded(), None
        if "timeout" in request.parameters:
            given = request.parameters["timeout"]
            timeout = (given.int64_param or given.uint64_param) / 1e6 or None
        with served.engine.refusals:
            wanted, inputs = _wanted(plan, request), _inputs(plan, request)
        wait = wait_for_result(context, timeout)
        if plan.state:
            result = infer_in_sequence(served, request, inputs, wait)
        else:
            result = infer(served.engine, inputs, wait)
        response = _RESPONSES["ModelInfer"](
            model_name=plan.name, model_version=_VERSION, id=request.id
        )
        write_outputs(response, result, wanted)
        return response

    def ModelStreamInfer(self, requests: Requests, context: Context) -> Iterator[Message]:
        served = self._native.loaded()
        plan, asked = served.engine.plan, deque[tuple[str, list[str]]]()

        def unpack(request: Message) -> Inputs:
            wanted: list[str] = []
            asked.append((request.id, wanted))  # first, since it gets an answer in any case
            if problem := _unknown(plan, request.model_name, request.model_version):
                raise InputError(problem)
            wanted += _wanted(plan, request)
            return _inputs(plan, request)

        if plan.state:
            stream: ServedStream = SequenceStream(served, requests, unpack)
        else:
            stream = ServedStream(served.engine, requests, unpack, served.unsent)
        for answer in stream.serve(context):
            response, (id, wanted) = _RESPONSES["ModelStreamInfer"](), asked.popleft()
            inner = response.infer_response
            inner.model_name, inner.model_version, inner.id = plan.name, _VERSION, id
            inner.parameters["triton_final_response"].bool_param = True
            try:
                write_outputs(inner, result_of(answer), wanted)
            except StagelineError as error:
                response.error_message = str(error)
            yield response

    def _find(self, name: str, version: str, context: Context) -> Plan:
        plan = self._native.loaded().engine.plan
        if problem := _unknown(plan, name, version):
            context.abort(grpc.StatusCode.NOT_FOUND, problem)
        return plan


def _unknown(plan: Plan, name: str, version: str) -> str | None:
    if name == plan.name and version in ("", _VERSION):
        return None
    asked = f"{name!r:.100}" + f" version {version:.20}" * bool(version)
    return f"request for unknown model {asked}; this server has {plan.name!r} version {_VERSION}"


def _inputs(plan: Plan, request: Message) -> Inputs:
    return read_inputs(request, [spec.name for spec in plan.given if spec.shape == ()])


def _wanted(plan: Plan, request: Message) -> Sequence[str]:
    if plan.decoder:
        raise InputError(
            f"{plan.name!r} generates text, which is not served over KServe; "
            "use `Client.generate`, or the Generate call of stageline.v1.Pipeline"
        )
    return read_wanted(request, [spec.name for spec in plan.returned])


def _dims(spec: TensorSpec, plan: Plan) -> list[int]:
    """The protocol cannot say that the rank is open, so such a tensor is shown as a row."""
    if spec.shape is None:
        return [-1]
    shape = spec.shape or (SCALAR if any(spec is each for each in plan.inputs) else ())
    return [size if isinstance(size, int) else -1 for size in shape]
