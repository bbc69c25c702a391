"""Liveness and readiness, as gRPC's health service.

gRPC's own servicer writes to each watcher from the thread that changes a status, under the lock
that checks need. One client that has stopped reading would hold up both.
"""

from collections.abc import Callable, Iterator

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from stageline.common.waiting import Bell
from stageline.server.gate import Context, wait_for


class Health(HealthServicer):
    """The health of one service, which also stands for the whole server's."""

    def __init__(self, service: str, is_ready: Callable[[], bool]) -> None:
        self.service, self.is_ready = service, is_ready
        self.changed = Bell()  # to be rung when `is_ready` may give another answer

    def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if (response := self._status(request)).status == response.SERVICE_UNKNOWN:
            context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return response

    def Watch(self, request: HealthCheckRequest, context: Context) -> Iterator[HealthCheckResponse]:
        wait, told = wait_for(context), None

        def has_changed() -> bool:
            return self._status(request) != told

        while wait.until(has_changed, self.changed):
            yield (told := self._status(request))

    def _status(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in ("", "liveness", self.service):
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        serving = request.service == "liveness" or self.is_ready()
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
