"""Liveness and readiness, over gRPC and over HTTP."""

import threading
from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse

from stageline.proto import pipeline_pb2

SERVICE_NAME: str = pipeline_pb2.DESCRIPTOR.services_by_name["Pipeline"].full_name


class Health:
    def __init__(self) -> None:
        self.is_ready: Callable[[], bool] = lambda: False
        self.servicer = health.HealthServicer()
        self.servicer.set("liveness", HealthCheckResponse.SERVING)
        self._published: bool | None = None
        self._lock = threading.Lock()
        self.update()

    def update(self) -> None:
        """Any thread calls this after `is_ready` may have changed."""
        with self._lock:
            if (ready := self.is_ready()) != self._published:
                self._published = ready
                status = HealthCheckResponse.SERVING if ready else HealthCheckResponse.NOT_SERVING
                for name in "", SERVICE_NAME:
                    self.servicer.set(name, status)

    def before(self, other: WSGIApplication) -> WSGIApplication:
        """Adds /live and /ready, for probes that cannot do the gRPC port's TLS handshake."""

        def answer(environment: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
            if (path := environment["PATH_INFO"]) not in ("/live", "/ready"):
                return other(environment, start)
            status = "200 OK" if path == "/live" or self.is_ready() else "503 Service Unavailable"
            start(status, [("Content-Type", "text/plain")])
            return [f"{status}\n".encode()]

        return answer
