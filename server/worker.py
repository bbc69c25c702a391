"""The life of `stageline worker`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from stageline.common.errors import ConfigError
from stageline.common.waiting import Wait
from stageline.pipeline.config.keys import TlsConfig
from stageline.pipeline.config.values import TcpAddress, UnixAddress
from stageline.pipeline.core import cache
from stageline.pipeline.remote.store import Store
from stageline.pipeline.remote.tls import server_context
from stageline.proto import worker_pb2, worker_pb2_grpc
from stageline.proto.credentials import read_identity
from stageline.server.gate import Context
from stageline.server.health import Health
from stageline.server.limits import Limits
from stageline.server.listeners import listening
from stageline.server.ports import Port, grpc_port
from stageline.server.signals import Signals
from stageline.server.worker_port import WorkerPort
from stageline.server.worker_service import WorkerService

SILENCE = 10  # seconds; after twice this, a pipeline that has vanished loses its stages

_SERVICE = "stageline.v1.Worker"


def serve_worker(
    listen: TcpAddress | UnixAddress,
    token: str,
    tls: TlsConfig | None,
    cache_size: int,
    allow_python: bool,
    on_ready: Callable[[str], None],
) -> None:
    """Run in the main thread until a signal comes. Pipelines take that for a worker's death."""
    signals = Signals()
    signals.loading = False
    try:
        store = Store(cache.folder("uploads"), cache_size)
    except OSError as error:
        raise ConfigError(f"cannot keep uploads: {error}; set XDG_CACHE_HOME") from error
    if tls:
        read_identity(tls.cert, tls.key)  # which says what is wrong with them
    service = WorkerService(store, token, allow_python)
    port = WorkerPort(token, server_context(tls.cert, tls.key) if tls else None, service.accept)
    add = partial(worker_pb2_grpc.add_WorkerServicer_to_server, _TrustingService(service, port))
    health = Health(dict.fromkeys(["", _SERVICE], True).get)
    limits = Limits(token, max_buffered=8 << 30)
    private = Port(port.grpc_address, tls, max_message=2 << 30, silence=SILENCE)
    with (
        listening(listen) as (listeners, address),
        grpc_port(private, limits, health, [add], [worker_pb2.DESCRIPTOR]),
        port.serving(listeners, address),
    ):
        on_ready(str(address))
        Wait().until(lambda: signals.count, signals.arrived)


class _TrustingService:
    """The service, with each caller's connection marked as trusted: the gate has seen its token."""

    def __init__(self, service: WorkerService, port: WorkerPort) -> None:
        self._service, self._port = service, port

    def __getattr__(self, method: str) -> Callable[[Any, Context], Any]:
        def call(request: Any, context: Context) -> Any:
            self._port.trust(context.peer())
            return getattr(self._service, method)(request, context)

        return call
