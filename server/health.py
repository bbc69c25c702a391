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
    """The health of a server's services. The empty name stands for the whole server."""

    def __init__(self, readiness: Callable[[str], bool | None]) -> None:
        """`readiness` gives None for a name that is unknown."""
        self.readiness = readiness
        self.changed = Bell()  # to be rung when that may give another answer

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
        if (serving := request.service == "liveness" or self.readiness(request.service)) is None:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
