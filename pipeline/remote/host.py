"""The link to a `stageline worker`."""

import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import grpc

from stageline.common.errors import ConfigError, Unavailable
from stageline.pipeline.bundle.artifact import StageArtifact, pack
from stageline.pipeline.core.plan import Host, Part, Placement
from stageline.pipeline.remote.link import Broken, Reply
from stageline.pipeline.remote.load import PROTOCOL, LoadRequest
from stageline.pipeline.stages.stage import DeviceInfo, Found
from stageline.pipeline.worker.protocol import Report, Task, read_reports
from stageline.proto import worker_pb2 as pb
from stageline.proto.credentials import open_channel, read_token
from stageline.proto.messages import read_tensors
from stageline.proto.worker_pb2_grpc import WorkerStub
from stageline.proto.writer import MessageWriter, numbered

_HOST = "/stageline.v1.Worker/Host"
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


class HostLink:
    """A `Link` that is one gRPC call."""

    def __init__(self, site: Host, part: Part, placement: Placement, probe: bool) -> None:
        self._site, self._part, self._placement = site, part, placement
        self._outgoing: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._channel: grpc.Channel | None = None
        self._call: Any = None
        self._closed = False
        self._lock = threading.Lock()

    def open(self) -> Report:
        artifact = pack(self._part)
        load = LoadRequest.of(artifact, self._placement).model_dump_json().encode()
        self._outgoing.put([pb.ToStage(load=load).SerializeToString()])
        with self._lock:
            if self._closed:
                raise Broken("the link was closed")
            self._channel, metadata = _dial(self._site)
            messages = (each for some in iter(self._outgoing.get, None) for each in some)
            host: Any = self._channel.stream_stream(_HOST, None, pb.FromStage.FromString)
            self._call = host(messages, metadata=metadata)
        self._outgoing.put(_chunks(artifact, self._next().missing))
        return self.receive().report

    def send(self, task: Task, inputs: Sequence[Any], stay: Sequence[bool] = ()) -> None:
        job = MessageWriter.of(pb.ToStage.Job(task=task), "inputs", numbered(inputs))
        self._outgoing.put([job.nest(pb.ToStage.JOB_FIELD_NUMBER).join()])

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


connect = HostLink


def _chunks(artifact: StageArtifact, names: Sequence[str]) -> Iterator[bytes]:
    """Each is read only when the connection has taken the one before."""
    for name, data in artifact.chunks(name for name in names if name in artifact.files):
        yield pb.ToStage(chunk=pb.ToStage.Chunk(file=name, data=data)).SerializeToString()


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
