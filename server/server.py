"""A server's life: bind, load, serve, drain, deliver, exit."""

import logging
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse
from prometheus_client import CollectorRegistry

from stageline.pipeline.config import Config
from stageline.pipeline.start import start
from stageline.proto.errors import PipelineStopped
from stageline.proto.waiting import Bell, Wait
from stageline.server.ports import SERVICE_NAME, grpc_port, metrics_port
from stageline.server.service import PipelineService, Served
from stageline.server.sessions import Sessions

log = logging.getLogger(__name__)


class Signals:
    """Counts SIGTERM, SIGHUP and Ctrl-C. The first asks to drain, the second to stop at once."""

    def __init__(self) -> None:
        self.count = 0
        self.arrived = Bell()
        self.loading = True
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self._handle)

    def _handle(self, *_: object) -> None:
        self.count += 1
        self.arrived.ring()
        if self.loading and self.count == 1:  # there is nothing to drain, and no wait to wake
            raise KeyboardInterrupt


def serve(config: Config, on_ready: Callable[[str, str], None]) -> None:
    """Run in the main thread until the pipeline stops. Raises PipelineStopped if it failed.

    `on_ready` gets the addresses for gRPC and for metrics.
    """
    signals = Signals()
    allow_stop = config.server.allow_stop
    allow_stop = config.server.listen.is_local if allow_stop is None else allow_stop
    service = PipelineService(allow_stop, config.server.max_message)
    checks = health.HealthServicer()
    checks.set("liveness", HealthCheckResponse.SERVING)
    _set_ready(checks, False)
    registry = CollectorRegistry()

    with ExitStack() as stack:
        metrics_address = stack.enter_context(metrics_port(config.server.metrics, registry))
        address = stack.enter_context(grpc_port(config.server, service, checks))
        log.info("listening on %s", address)
        supervisor = start(config)
        stack.callback(supervisor.stop, 0)
        signals.loading = False

        engine = supervisor.engine
        served = service.served = Served(supervisor, Sessions(engine, config.queue.unread))
        supervisor.delays_idle_exit = served.sessions.owe_results
        registry.register(engine.metrics)
        _set_ready(checks, True)
        stack.enter_context(
            engine.refusing.heard_by(lambda: _set_ready(checks, not engine.refusal))
        )
        on_ready(str(address), str(metrics_address))

        _serve(served, signals)
        _set_ready(checks, False)
        if not engine.refusal:  # a Stop brings its own timeout
            engine.drain(config.shutdown.drain_timeout, "the server is shutting down")
        log.info("%s; delivering what clients are owed", engine.refusal)
        _deliver(service, signals)
    if supervisor.failure:
        raise PipelineStopped(supervisor.failure)


def _serve(served: Served, signals: Signals) -> None:
    def over() -> bool:
        return bool(signals.count or served.engine.refusal)

    while not over():
        Wait(served.sessions.expire()).until(over, signals.arrived, served.engine.refusing)


def _deliver(service: PipelineService, signals: Signals) -> None:
    def done() -> bool:
        return signals.count > 1 or service.is_settled() or time.monotonic() >= service.deadline()

    while not done():  # the deadline can move either way, so it is looked at afresh
        Wait(0.1).until(done, signals.arrived, service.calls_ended)


def _set_ready(checks: health.HealthServicer, ready: bool) -> None:
    for name in ("", SERVICE_NAME):
        checks.set(name, HealthCheckResponse.SERVING if ready else HealthCheckResponse.NOT_SERVING)
