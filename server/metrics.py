"""The HTTP server for Prometheus, and for probes that cannot do the gRPC port's TLS handshake."""

import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import unquote

from prometheus_client import CollectorRegistry, MetricsHandler

from stageline.pipeline.config.values import TcpAddress
from stageline.server.health import Health
from stageline.server.limits import EvictingSet

_STATUSES = {True: HTTPStatus.OK, False: HTTPStatus.SERVICE_UNAVAILABLE, None: HTTPStatus.NOT_FOUND}


class MetricsServer(ThreadingTCPServer):
    """An HTTP server with a thread for each connection, and at most `limit` connections."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(
        self, address: TcpAddress, registry: CollectorRegistry, health: Health, limit: int
    ) -> None:
        self.health = health
        self._connections = EvictingSet(limit)
        self._descriptors = threading.Semaphore(limit)
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        self.address_family, *_, bound = found[0]
        super().__init__((str(bound[0]), address.port), _Handler.factory(registry))

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request, partial(_hang_up, request))
        self._descriptors.acquire()  # waits until the connection that gave way is closed
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)
        self._descriptors.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(MetricsHandler):
    """The answers on one connection."""

    server: MetricsServer
    timeout = 30  # seconds of silence

    def do_GET(self) -> None:
        if self.path.partition("?")[0] == "/metrics":
            super().do_GET()
        else:
            self.wfile.write(self._send_status())

    def do_HEAD(self) -> None:
        self._send_status()

    def _send_status(self) -> bytes:
        """Returns the body that goes with it."""
        match self.path.partition("?")[0].split("/", 2)[1:]:
            case ["metrics" | "live" | "livez"]:
                status = HTTPStatus.OK
            case ["ready" | "readyz", *name]:
                service = f"pipeline/{unquote(name[0])}" if name else ""
                status = _STATUSES[self.server.health.readiness(service)]
            case _:
                status = HTTPStatus.NOT_FOUND
        self.send_response(status)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        return f"{status.value} {status.phrase}\n".encode()


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):  # the peer was first
        connection.shutdown(socket.SHUT_RDWR)
