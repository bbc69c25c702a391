"""The server's two listening sockets: gRPC, and HTTP for metrics."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry, start_http_server

from stageline.pipeline.config import ServerConfig
from stageline.pipeline.values import TcpAddress, UnixAddress
from stageline.proto import pipeline_pb2, pipeline_pb2_grpc
from stageline.proto.errors import ConfigError
from stageline.server.service import MAX_CALLS, PipelineService

SERVICE_NAME: str = pipeline_pb2.DESCRIPTOR.services_by_name["Pipeline"].full_name

_SPARE_THREADS = 64  # beyond MAX_CALLS, so that health checks and refusals always find one
_FLUSH_SECONDS = 1.0  # for the last replies to leave


@contextmanager
def grpc_port(
    config: ServerConfig, service: PipelineService, checks: health.HealthServicer
) -> Iterator[TcpAddress | UnixAddress]:
    options = {
        "grpc.so_reuseport": 0,  # or two servers would silently share one port
        "grpc.max_receive_message_length": min(int(config.max_message), 2**31 - 1),
        "grpc.keepalive_time_ms": 60_000,  # notices clients that vanish
        "grpc.http2.min_ping_interval_without_data_ms": 10_000,  # lets them notice us vanish
    }
    threads = ThreadPoolExecutor(MAX_CALLS + _SPARE_THREADS, "stageline-call")
    server = grpc.server(threads, options=list(options.items()))
    pipeline_pb2_grpc.add_PipelineServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)

    address = config.listen
    try:
        _check_free(address)
        port = server.add_insecure_port(str(address))
    except (OSError, RuntimeError) as error:
        raise _unusable(address, error, "`server.listen` or --listen") from error
    server.start()
    try:
        yield replace(address, port=port) if isinstance(address, TcpAddress) else address
    finally:
        server.stop(_FLUSH_SECONDS).wait()


@contextmanager
def metrics_port(address: TcpAddress, registry: CollectorRegistry) -> Iterator[TcpAddress]:
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise _unusable(address, error, "`server.metrics` or --metrics") from error
    with server:
        try:
            yield replace(address, port=server.server_port)
        finally:
            server.shutdown()


def _check_free(address: TcpAddress | UnixAddress) -> None:
    """gRPC does not say why it cannot bind, and would take a Unix socket from a live server."""
    if isinstance(address, TcpAddress):
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        socket.create_server((address.host, address.port), family=family).close()
        return
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(address.path) == 0:
            raise OSError("Address already in use")


def _unusable(address: object, error: Exception, setting: str) -> ConfigError:
    reason = str(getattr(error, "strerror", None) or error).split(" (")[0].split(";")[0]
    return ConfigError(f"cannot listen on {address}: {reason}; choose another with {setting}")
