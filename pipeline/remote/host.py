"""The gRPC calls that control a `stageline worker`. No tensor travels in them."""

import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import grpc

from stageline.common.errors import ConfigError, Unavailable
from stageline.pipeline.bundle.artifact import StageArtifact, pack
from stageline.pipeline.core.plan import Host
from stageline.pipeline.remote.link import Broken
from stageline.pipeline.remote.load import OTHER_VERSION, PROTOCOL, JoinRequest, LoadRequest
from stageline.pipeline.stages.stage import DeviceInfo, Found
from stageline.pipeline.worker.protocol import Report, WorkerInit
from stageline.proto import worker_pb2 as pb
from stageline.proto.credentials import open_channel, read_token
from stageline.proto.worker_pb2_grpc import WorkerStub

_OPTIONS = {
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
        raise ConfigError(f"the worker at {site} {OTHER_VERSION}")
    devices = [DeviceInfo(d.name, d.replay, d.memory, d.driver) for d in answer.devices]
    return Found(devices, answer.reason, list(answer.cores), answer.quota)


class Control:
    """One instance's calls to one host. Each raises Broken, and `close` ends them all."""

    def __init__(self, site: Host) -> None:
        self._site = site
        self._channel, self._metadata = _dial(site)
        self._stub = WorkerStub(self._channel)

    def join(self, request: JoinRequest) -> bytes:
        """Have the host make its share of the instance. Returns the key to that."""
        message = pb.JoinRequest(protocol=PROTOCOL, share=request.model_dump_json().encode())
        self._joined = self._call(self._stub.Join, message)
        return self._next(self._joined).key

    def on_end(self, action: Callable[[], None]) -> None:
        self._joined.add_done_callback(lambda _: action())

    def load(self, key: bytes, init: WorkerInit, calling: Callable[[Any], None]) -> Report:
        """Upload a stage. Its worker lasts until the call, which `calling` gets, is cancelled."""
        artifact, outgoing = pack(init.part), queue.SimpleQueue[Iterable[pb.ToStage] | None]()
        stage = LoadRequest.of(artifact, init.placement).model_dump_json().encode()
        place = {"number": init.stage, "replica": init.replica, "birth": init.birth}
        outgoing.put([pb.ToStage(load=pb.ToStage.Load(key=key, stage=stage, **place))])
        messages = (each for some in iter(outgoing.get, None) for each in some)
        try:
            calling(call := self._call(self._stub.Host, messages))
            outgoing.put(_chunks(artifact, self._next(call).missing))
        finally:
            outgoing.put(None)
        return Report.decode(self._next(call).report)

    def connect(self, request: pb.ConnectRequest, on_linked: Callable[[], None]) -> NoReturn:
        """Have the host send straight to another, for as long as it can."""
        self._next(call := self._call(self._stub.Connect, request))
        on_linked()
        while True:
            self._next(call)

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Any, request: object) -> Any:
        try:
            return method(request, metadata=self._metadata)
        except ValueError:  # which is how gRPC says it
            raise Broken(f"the connection to the worker at {self._site} is closed") from None

    def _next(self, call: Iterator[pb.Progress]) -> pb.Progress:
        try:
            message = next(call, None)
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
        case grpc.StatusCode.INVALID_ARGUMENT:
            return ConfigError(f"{worker} {failure.details()}")
        case grpc.StatusCode.UNIMPLEMENTED:
            return ConfigError(f"{worker} is something else; start `stageline worker` there")
    return Unavailable(
        f"{worker} cannot be reached; check that it is running and, if it has TLS, "
        f"`workers.ca` ({failure.details()})"
    )
