"""A server's life: bind, load, serve, drain, deliver, exit."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial

from stageline.common.errors import PipelineStopped
from stageline.common.waiting import Wait
from stageline.pipeline.config.keys import Config
from stageline.pipeline.runtime.metrics import registry_of
from stageline.pipeline.worker.linux import wait_your_turn
from stageline.proto import kserve, pipeline_pb2
from stageline.proto.credentials import read_token
from stageline.proto.pipeline_pb2_grpc import add_PipelineServicer_to_server
from stageline.server.health import Health
from stageline.server.kserve import KServeService
from stageline.server.limits import Limits
from stageline.server.ports import Port, grpc_port, metrics_port
from stageline.server.repository import Repository
from stageline.server.service import PipelineService
from stageline.server.sessions import LIFETIME
from stageline.server.signals import Signals
from stageline.server.tuning import tune_process

# A refused call counts as a rejected request if its method or path ends in one of these.
_REQUESTS = (
    *("Infer", "InferEach", "Run", "Generate"),
    *("infer", "/infer/{name}", "completions", "embeddings"),
)

log = logging.getLogger(__name__)


def serve(
    configs: Sequence[Config],
    flags: Mapping[str, object],
    on_ready: Callable[[dict[str, str]], None],
) -> None:
    """Run in the main thread until every pipeline stops. Raises PipelineStopped if one failed.

    `flags` take the place of `server` keys. `on_ready` gets the addresses, by what they are for.
    """
    repository = Repository(configs, flags)
    wait_your_turn()
    signals, settings = Signals(), repository.settings

    def on_full(method: str) -> None:
        if method.endswith(_REQUESTS):
            repository.count_refusal()

    token = read_token(settings.token_file) if settings.token_file else None
    limits = Limits(token, settings.max_buffered, on_full)
    with ExitStack() as stack:
        addresses = _listen(stack, repository, limits)
        stack.enter_context(closing(repository))
        try:
            repository.load()
            signals.loading = False
        except KeyboardInterrupt:
            if not repository.served:
                raise
        else:
            tune_process()
            on_ready(addresses)
            _serve(repository, signals)
        _drain(repository)
        _deliver(repository, limits, signals)
    if failures := [(e.name, e.failure) for e in repository.entries.values() if e.failure]:
        named = len(repository.entries) > 1
        raise PipelineStopped("; ".join(f"{name!r}: " * named + why for name, why in failures))


def _listen(stack: ExitStack, repository: Repository, limits: Limits) -> dict[str, str]:
    settings, enter = repository.settings, stack.enter_context
    health = Health(partial(_readiness, repository))
    enter(repository.changed.heard_by(health.changed.ring))
    metrics = enter(metrics_port(settings.metrics, registry_of(repository.collect), health))
    port = Port(settings.listen, settings.tls, settings.max_message, silence=60)
    native = partial(add_PipelineServicer_to_server, PipelineService(repository))
    services = native, KServeService(repository).add_to
    files = pipeline_pb2.DESCRIPTOR, kserve.SERVICE.file
    address = enter(grpc_port(port, limits, health, services, files))
    log.info("listening on %s", address)
    addresses = {"grpc": str(address), "metrics": f"http://{metrics}/metrics"}
    if settings.http:
        from stageline.server.http.port import http_port  # aiohttp is slow to import

        addresses["http"] = enter(http_port(settings.http, repository, limits))
    return addresses


def _readiness(repository: Repository, service: str) -> bool | None:
    if service in ("", "stageline.v1.Pipeline"):
        return repository.is_ready
    kind, _, name = service.partition("/")
    entry = repository.entries.get(name) if kind == "pipeline" else None
    return entry.is_ready if entry else None


def _serve(repository: Repository, signals: Signals) -> None:
    def over() -> bool:
        return bool(signals.count) or repository.is_over

    while not over():
        due = min((each.sessions.expire() for each in repository.served), default=LIFETIME)
        Wait(due).until(over, signals.arrived, repository.changed)


def _drain(repository: Repository) -> None:
    repository.drain()
    engines = [each.engine for each in repository.served]
    Wait().until(lambda: all(each.refusal for each in engines), repository.changed)
    reasons = dict.fromkeys(str(each.refusal) for each in engines)
    log.info("%s; delivering what clients are owed", "; ".join(reasons))


def _deliver(repository: Repository, limits: Limits, signals: Signals) -> None:
    def done() -> bool:
        served = repository.served
        quiet = all("ServerReflection" in method for method in limits.open_methods())
        settled = quiet and not any(each.sessions.owe_results() for each in served)
        return settled or signals.count > 1 or time.monotonic() >= max(e.deadline() for e in served)

    while not done():  # the deadline can move either way, so it is looked at afresh
        Wait(0.05).until(done, signals.arrived)
