"""The gRPC port and the metrics port, and the checks that every listening socket needs."""

import errno
import resource
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2
from prometheus_client import CollectorRegistry

from stageline.common.errors import ConfigError, Unavailable
from stageline.pipeline.config.keys import TlsConfig
from stageline.pipeline.config.values import TcpAddress, UnixAddress
from stageline.proto.credentials import read_authorities, read_identity
from stageline.server.gate import Gate
from stageline.server.health import Health
from stageline.server.limits import FLUSH_SECONDS, MAX_CALLS, Limits
from stageline.server.metrics import MetricsServer

MAX_CONNECTIONS = 10_000
MAX_METRICS_CONNECTIONS = 128

# Threads are started as they are needed. There can be one for every call that the gate lets in,
# and more, so that health checks and refusals always find one.
_MAX_THREADS = 32 * MAX_CALLS


class Port(NamedTuple):
    """The settings of a gRPC port."""

    listen: TcpAddress | UnixAddress
    tls: TlsConfig | None
    max_message: int
    silence: int  # seconds until a client is pinged, and again until it counts as gone


@contextmanager
def grpc_port(
    config: Port,
    limits: Limits,
    checks: Health,
    services: Iterable[Callable[[grpc.Server], object]],
    files: Iterable[Any],
) -> Iterator[TcpAddress | UnixAddress]:
    """Each of `services` adds itself. `files` are the descriptors of their protocols."""
    options = {
        "grpc.so_reuseport": 0,  # or two servers would silently share one port
        "grpc.max_receive_message_length": min(int(config.max_message), 2**31 - 1),
        "grpc.max_allowed_incoming_connections": make_room(MAX_CONNECTIONS, share=1 / 2),
        "grpc.keepalive_time_ms": 1000 * config.silence,
        "grpc.http2.ping_timeout_ms": 1000 * config.silence,
        "grpc.http2.min_ping_interval_without_data_ms": 5000,  # clients may ping that often
    }
    threads = ThreadPoolExecutor(_MAX_THREADS, "stageline-call")
    server = grpc.server(threads, interceptors=[Gate(limits)], options=list(options.items()))
    for add in services:
        add(server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    _reflect(server, [*files, health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR])

    address, credentials = config.listen, config.tls and _credentials(config.tls)
    try:
        check_free(address)
        if credentials:
            port = server.add_secure_port(str(address), credentials)
        else:
            port = server.add_insecure_port(str(address))
    except (OSError, RuntimeError) as error:
        raise unusable(address, error, "`server.listen` or --listen") from error
    server.start()
    try:
        yield replace(address, port=port) if isinstance(address, TcpAddress) else address
    finally:
        server.stop(FLUSH_SECONDS).wait()


@contextmanager
def metrics_port(
    address: TcpAddress, registry: CollectorRegistry, checks: Health
) -> Iterator[TcpAddress]:
    limit = make_room(MAX_METRICS_CONNECTIONS, share=1 / 8)
    try:
        server = MetricsServer(address, registry, checks, limit)
    except OSError as error:
        raise unusable(address, error, "`server.metrics` or --metrics") from error
    with server:
        threading.Thread(target=server.serve_forever, name="stageline-metrics", daemon=True).start()
        try:
            yield replace(address, port=server.server_address[1])
        finally:
            server.shutdown()


def _reflect(server: grpc.Server, files: Sequence[Any]) -> None:
    """The files come from several pools, and reflection takes one."""
    pool = DescriptorPool()
    for file in files:
        for each in *file.dependencies, file:
            pool.AddSerializedFile(each.serialized_pb)
    names = [service.full_name for file in files for service in file.services_by_name.values()]
    reflection.enable_server_reflection(names, server, pool)


def _credentials(tls: TlsConfig) -> grpc.ServerCredentials:
    clients = read_authorities(tls.client_ca) if tls.client_ca else None
    return grpc.ssl_server_credentials([read_identity(tls.cert, tls.key)], clients, bool(clients))


def make_room(connections: int, share: float) -> int:
    """How many fit in that share of the descriptors. The rest is kept for restarting workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, int(connections / share)))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(connections, int(soft * share))


def check_free(address: TcpAddress | UnixAddress) -> None:
    """gRPC does not say why it cannot bind, and would take a Unix socket from a live server."""
    if isinstance(address, TcpAddress):
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        socket.create_server((address.host, address.port), family=family).close()
        return
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(address.path) == 0:
            raise OSError("Address already in use")


def unusable(address: object, error: Exception, setting: str) -> ConfigError:
    reason = str(getattr(error, "strerror", None) or error).split(" (")[0].split(";")[0]
    network_is_late = getattr(error, "errno", None) in (errno.EADDRNOTAVAIL, socket.EAI_AGAIN)
    kind = Unavailable if network_is_late else ConfigError
    return kind(f"cannot listen on {address}: {reason}; choose another with {setting}")
