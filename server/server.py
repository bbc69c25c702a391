"""A server's life: bind, load, serve, drain, deliver, exit."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from prometheus_client import CollectorRegistry

from stageline.common.errors import ConfigError, PipelineStopped
from stageline.common.waiting import Wait
from stageline.pipeline.config.keys import Config, ServerConfig
from stageline.pipeline.runtime.start import start
from stageline.pipeline.worker.linux import wait_your_turn
from stageline.proto import kserve, pipeline_pb2
from stageline.proto.credentials import read_token
from stageline.proto.pipeline_pb2_grpc import add_PipelineServicer_to_server
from stageline.server.budget import Budget
from stageline.server.health import Health
from stageline.server.kserve import KServeService
from stageline.server.limits import Limits
from stageline.server.ports import Port, grpc_port, metrics_port
from stageline.server.sequences import Sequences
from stageline.server.service import PipelineService, Served
from stageline.server.sessions import Sessions
from stageline.server.signals import Signals
from stageline.server.tuning import tune_process

log = logging.getLogger(__name__)


def serve(config: Config, on_ready: Callable[[str, str], None]) -> None:
    """Run in the main thread until the pipeline stops. Raises PipelineStopped if it failed.

    `on_ready` gets the addresses for gRPC and for metrics.
    """
    _check_guarded(config.server)
    wait_your_turn()
    signals = Signals()
    settings = config.server
    allow_stop = settings.listen.is_local if settings.allow_stop is None else settings.allow_stop
    service = PipelineService(allow_stop, settings.max_message)
    token = read_token(settings.token_file) if settings.token_file else None
    limits = Limits(token, settings.max_buffered, service.count_refusal)
    health, registry = Health("stageline.v1.Pipeline", service.is_ready), CollectorRegistry()

    with ExitStack() as stack:
        metrics_address = stack.enter_context(metrics_port(settings.metrics, registry, health))
        port = Port(settings.listen, settings.tls, settings.max_message, silence=60)
        services = partial(add_PipelineServicer_to_server, service), KServeService(service).add_to
        files = pipeline_pb2.DESCRIPTOR, kserve.SERVICE.file
        address = stack.enter_context(grpc_port(port, limits, health, services, files))
        log.info("listening on %s", address)
        engine = start(config)
        stack.callback(engine.stop, 0)
        signals.loading = False

        sessions = Sessions(engine, config.queue.unread, settings.max_buffered)
        unsent = Budget(settings.max_buffered)
        served = Served(engine, sessions, unsent, Sequences(engine), Sequences(engine))
        service.served = served
        engine.delays_idle_exit = sessions.owe_results
        registry.register(engine.metrics)
        for bell in engine.refusing, engine.changed:
            stack.enter_context(bell.heard_by(health.changed.ring))
        tune_process()
        on_ready(str(address), str(metrics_address))

        _serve(served, signals)
        if not engine.refusal:  # a Stop brings its own timeout
            engine.drain(config.shutdown.drain_timeout, "the server is shutting down")
            Wait().until(lambda: engine.refusal, engine.refusing)
        log.info("%s; delivering what clients are owed", engine.refusal)
        _deliver(service, served, limits, signals)
    if engine.failure:
        raise PipelineStopped(engine.failure)


def _check_guarded(settings: ServerConfig) -> None:
    """TLS without `client_ca` proves who the server is, and nothing about its callers."""
    knows_callers = settings.token_file or (settings.tls and settings.tls.client_ca)
    if not (settings.listen.is_local or knows_callers or settings.anonymous):
        raise ConfigError(
            f"{settings.listen} is beyond loopback, so anyone who can reach it could call"
            f"{', even with TLS' if settings.tls else ''}; make a token with "
            "`openssl rand -hex 32 > token.txt` and give it as `server.token_file` or "
            "--token-file, or set `server.tls.client_ca`, or allow it with `server.anonymous: true`"
        )


def _serve(served: Served, signals: Signals) -> None:
    def over() -> bool:
        return bool(signals.count or served.engine.refusal)

    while not over():
        Wait(served.sessions.expire()).until(over, signals.arrived, served.engine.refusing)


def _deliver(service: PipelineService, served: Served, limits: Limits, signals: Signals) -> None:
    def done() -> bool:
        quiet = all("ServerReflection" in method for method in limits.open_methods())
        settled = quiet and not served.sessions.owe_results()
        return settled or signals.count > 1 or time.monotonic() >= service.deadline()

    while not done():  # the deadline can move either way, so it is looked at afresh
        Wait(0.05).until(done, signals.arrived)
