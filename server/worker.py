"""The life of `stageline worker`."""

from collections.abc import Callable
from functools import partial

from stageline.common.errors import ConfigError
from stageline.common.waiting import Wait
from stageline.pipeline.config.keys import TlsConfig
from stageline.pipeline.config.values import TcpAddress, UnixAddress
from stageline.pipeline.core import cache
from stageline.pipeline.remote.store import Store
from stageline.proto import worker_pb2, worker_pb2_grpc
from stageline.server.health import Health
from stageline.server.limits import Limits
from stageline.server.ports import Port, grpc_port
from stageline.server.signals import Signals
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
    health = Health(_SERVICE, is_ready=lambda: True)
    add = partial(worker_pb2_grpc.add_WorkerServicer_to_server, WorkerService(store, allow_python))
    limits = Limits(token, max_buffered=8 << 30)
    port = Port(listen, tls, max_message=2 << 30, silence=SILENCE)
    with grpc_port(port, limits, health, [add], [worker_pb2.DESCRIPTOR]) as address:
        on_ready(str(address))
        Wait().until(lambda: signals.count, signals.arrived)
