"""The link to a `stageline worker`."""

import queue
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from stageline.common.errors import ConfigError, Unavailable
from stageline.pipeline.bundle.artifact import StageArtifact, pack
from stageline.pipeline.core.plan import Host, Part, Placement
from stageline.pipeline.remote.link import Broken, Link, Reply
from stageline.pipeline.remote.order import PROTOCOL, Order
from stageline.pipeline.stages.stage import DeviceInfo, Found
from stageline.pipeline.worker.protocol import Report, Task, read_reports
from stageline.proto import worker_pb2 as pb
from stageline.proto.credentials import open_channel, read_token
from stageline.proto.messages import add_tensors, read_tensors
from stageline.proto.worker_pb2_grpc import WorkerStub

_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.min_reconnect_backoff_ms": 5000,  # which is also the time that connecting may take
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.use_local_subchannel_pool": 1,
}


def survey(site: Host, kind: str) -> Found:
    channel, metadata = _dial(site)
    try:
        with channel:
            request = pb.SurveyRequest(kind=kind)
            answer = WorkerStub(channel).Survey(request, metadata=metadata, timeout=150)
    except grpc.RpcError as failure:
        raise _explain(site, failure) from None
    if answer.protocol != PROTOCOL:
        raise ConfigError(f"the worker at {site} has another version; install the same on both")
    devices = [DeviceInfo(d.name, d.replay, d.memory, d.driver) for d in answer.devices]
    return Found(devices, answer.reason, list(answer.cores), answer.quota)


def connect(site: Host, part: Part, placement: Placement, probe: bool = False) -> Link:
    return HostLink(site, part, placement)


class HostLink:
    """A `Link` that is one gRPC call."""

    def __init__(self, site: Host, part: Part, placement: Placement) -> None:
        self._site, self._part, self._placement = site, part, placement
        self._outgoing: queue.SimpleQueue[Iterator[pb.ToStage] | None] = queue.SimpleQueue()
        self._channel: grpc.Channel | None = None
        self._call: Any = None
        self._closed = False
        self._lock = threading.Lock()

    def open(self) -> Report:
        artifact = pack(self._part)
        order = Order.of(artifact, self._placement).model_dump_json().encode()
        self._outgoing.put(iter([pb.ToStage(order=order)]))
        with self._lock:
            if self._closed:
                raise Broken("the link was closed")
            self._channel, metadata = _dial(self._site)
            messages = (each for some in iter(self._outgoing.get, None) for each in some)
            self._call = WorkerStub(self._channel).Host(messages, metadata=metadata)
        self._outgoing.put(_chunks(artifact, self._next().missing))
        return self.receive().report

    def send(self, task: Task, inputs: Sequence[Any], stay: Sequence[bool] = ()) -> None:
        message = pb.ToStage()
        message.job.task = task
        add_tensors(message.job.inputs, ((str(i), array) for i, array in enumerate(inputs)))
        self._outgoing.put(iter([message]))

    def receive(self) -> Reply:
        message = self._next()
        (report,), _ = read_reports(message.report)
        return Reply(report, list(read_tensors(message.outputs).values()))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._outgoing.put(None)
            if self._channel:
                self._channel.close()

    def _next(self) -> pb.FromStage:
        try:
            message: pb.FromStage | None = next(self._call, None)
        except grpc.RpcError as failure:
            error = _explain(self._site, failure)
            raise Broken(str(error)) from error
        if message is None or message.broken:
            raise Broken(message.broken if message else f"the worker at {self._site} hung up")
        return message


def _chunks(artifact: StageArtifact, names: Sequence[str]) -> Iterator[pb.ToStage]:
    """Each is read only when the connection has taken the one before."""
    for name, data in artifact.chunks(name for name in names if name in artifact.files):
        yield pb.ToStage(chunk=pb.ToStage.Chunk(file=name, data=data))


def _dial(site: Host) -> tuple[grpc.Channel, list[tuple[str, str]]]:
    metadata = [("authorization", f"Bearer {read_token(site.token_file)}")]
    return open_channel(site.address, _OPTIONS, site.ca), metadata


def _explain(site: Host, failure: grpc.RpcError) -> ConfigError:
    worker = f"the worker at {site}"
    match failure.code():
        case grpc.StatusCode.UNAUTHENTICATED:
            return ConfigError(
                f"{worker} refuses the token; give it the same as `workers.token_file`"
            )
        case grpc.StatusCode.UNIMPLEMENTED:
            return ConfigError(f"{worker} is something else; start `stageline worker` there")
    return Unavailable(
        f"{worker} cannot be reached; check that it is running and, if it has TLS, "
        f"`workers.ca` ({failure.details()})"
    )
