"""A server's pipelines, by name. Each loads, fails, stops and is reloaded on its own.

loading --> served --> stopped or failed --reload--> loading
        \\-> failed
"""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from prometheus_client import Metric

from stageline.common.errors import (
    ConfigError,
    NotAllowed,
    NotFound,
    PipelineStopped,
    StagelineError,
    suggest,
)
from stageline.common.waiting import Bell, Wait, in_background
from stageline.pipeline.config.configure import reread
from stageline.pipeline.config.keys import Config, ServerConfig
from stageline.pipeline.planner.placing import Allotment
from stageline.pipeline.runtime.start import start
from stageline.server.served import Buffers, Served
from stageline.server.settings import allows_stop, check_guarded, merge, origin

MAX_PIPELINES = 64

_LOADING = "the pipeline is still loading; wait until it is ready"
_CLOSED = "the server is shutting down"

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Entry:
    """One name, and whatever serves under it."""

    name: str
    config: Config
    served: Served | None = None
    error: Exception | None = None  # why it has not loaded
    is_restarting: bool = False  # by a reload, after it has failed or stopped

    @property
    def is_new(self) -> bool:
        return not (self.served or self.error)

    @property
    def is_loading(self) -> bool:
        return self.is_new or self.is_restarting

    @property
    def is_ready(self) -> bool:
        return bool(self.served and self.served.engine.ready)

    @property
    def refusal(self) -> str | None:
        """Why it takes no requests."""
        if self.is_loading:
            return _LOADING
        if served := self.served:
            return served.engine.refusal
        return f"the pipeline has failed to load: {self.error}"

    @property
    def failure(self) -> str | None:
        if served := self.served:
            return served.engine.failure
        return str(self.error) if self.error else None

    def loaded(self) -> Served:
        if not (served := self.served):
            raise PipelineStopped(self.refusal)
        return served


class Repository:
    """The entries by name. They load one at a time, so that none is measured as another loads."""

    def __init__(self, configs: Sequence[Config], flags: Mapping[str, object]) -> None:
        """`flags` take the place of `server` keys."""
        self.settings, self._flags = merge(configs, flags), flags
        check_guarded(self.settings)
        self.entries = _by_name(configs)
        self.changed = Bell()  # rung when one may have become ready, or ceased to be
        self._buffers, self._allotment = Buffers(self.settings.max_buffered), Allotment()
        self._turn = threading.RLock()
        self._closed = False

    @property
    def served(self) -> list[Served]:
        return [*filter(None, (entry.served for entry in self.entries.values()))]

    @property
    def is_ready(self) -> bool:
        """One that has failed or stopped must not have a balancer turn away the others' callers."""
        entries = self.entries.values()
        return any(each.is_ready for each in entries) and not any(e.is_new for e in entries)

    @property
    def is_over(self) -> bool:
        return all(each.refusal and not each.is_loading for each in self.entries.values())

    def entry(self, name: str | None) -> Entry:
        """The only one needs no name."""
        if name is None and len(self.entries) == 1:
            return next(iter(self.entries.values()))
        if name is None:
            raise NotFound(f"this server has several pipelines; {suggest('', self.entries)}")
        if name not in self.entries:
            raise NotFound(f"unknown model {name!r:.100}; {suggest(name[:100], self.entries)}")
        return self.entries[name]

    def find(self, name: str | None) -> Served:
        return self.entry(name).loaded()

    def check_allowed(self, call: str) -> None:
        if not allows_stop(self.settings):
            raise NotAllowed(f"this server refuses {call}; to allow that, set `server.allow_stop`")

    def count_refusal(self) -> None:
        """Count a request that was refused unread. With several pipelines, it counts for none."""
        with suppress(NotFound, PipelineStopped):
            self.find(None).engine.refusals.count()

    def collect(self) -> Iterator[Metric]:
        for served in self.served:
            yield from served.engine.collect()

    def load(self) -> None:
        """Raises the first one's error if none has loaded."""
        with self._turn:
            for entry in self.entries.values():
                with self._noting_failure(entry):
                    self._allotment.claim(entry.name, entry.config)
            for entry in [each for each in self.entries.values() if not each.error]:
                with self._noting_failure(entry):
                    self._start(entry, entry.config)
        if not self.served:
            raise next(entry.error for entry in self.entries.values() if entry.error)

    def reload(self, name: str | None) -> None:
        """Read its files again. One that has failed or stopped starts afresh.

        Planning cannot be cut short, so it has a thread that the server's exit does not wait for.
        """
        self.check_allowed("reloads")
        entry, outcome = self.entry(name), Future[None]()

        def work() -> None:
            try:
                self._reload(entry)
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)
            self.changed.ring()

        in_background(work)
        Wait().until(lambda: outcome.done() or self._closed, self.changed)
        if not outcome.done():
            raise PipelineStopped(_CLOSED)
        outcome.result()

    def drain(self) -> None:
        """Returns at once. One that is stopping already keeps its own timeout."""
        self._closed = True
        for engine in (each.engine for each in self.served if not each.engine.refusal):
            engine.drain(engine.config.shutdown.drain_timeout, _CLOSED)
        self.changed.ring()

    def close(self) -> None:
        self._closed = True
        self.changed.ring()
        for served in self.served:
            served.engine.drain(0)
        for served in self.served:
            served.engine.stop(0)

    @contextmanager
    def _noting_failure(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except StagelineError as error:
            entry.error = error
            self.changed.ring()
            if len(self.entries) > 1:
                log.error("%r has failed to load: %s", entry.name, error)

    def _reload(self, entry: Entry) -> None:
        with self._turn, self._allotment.undone_on_error():
            if self._closed:
                raise PipelineStopped(_CLOSED)
            try:
                if (served := entry.served) and not served.engine.refusal:
                    with served.switcher.counted():
                        self._switch(entry, served, self._reread(entry))
                else:
                    entry.is_restarting = True
                    self._start(entry, self._reread(entry))
            except StagelineError as error:
                log.error("%r has not been reloaded: %s", entry.name, error)
                entry.error = None if entry.served else error
                raise
            finally:
                entry.is_restarting = False
        log.info("%r has been reloaded", entry.name)

    def _reread(self, entry: Entry) -> Config:
        config = reread(entry.config)
        if config.name not in (None, entry.name):
            raise ConfigError(f"{origin(config)}: a new `name` takes a restart of the server")
        others = [each.config for each in self.entries.values() if each is not entry]
        settings = merge([config, *others], self._flags)
        for key in ServerConfig.model_fields:
            if getattr(settings, key) != getattr(self.settings, key):
                raise ConfigError(f"{origin(config)}: a new `server.{key}` takes a restart")
        self._allotment.claim(entry.name, config)
        return config.model_copy(update={"name": entry.name})

    def _start(self, entry: Entry, config: Config) -> None:
        if old := entry.served:
            old.engine.stop()
        engine = start(config, self._allotment.place(entry.name))
        for bell in engine.refusing, engine.changed:  # first, as a signal may cut the rest short
            bell.listeners.add(self.changed.ring)
        entry.config, entry.served = config, Served(engine, self._buffers)
        if old:
            old.sessions.close()
        if self._closed:  # `drain` may have missed it
            engine.stop(0)
        self._allotment.hold(entry.name, config, engine.plan)
        self.changed.ring()

    def _switch(self, entry: Entry, served: Served, config: Config) -> None:
        served.switcher.reload(config, self._allotment.place(entry.name))
        served.sessions.unread.limit = config.queue.unread
        self._allotment.hold(entry.name, config, served.engine.plan)
        entry.config = config


def _by_name(configs: Sequence[Config]) -> dict[str, Entry]:
    if len(configs) > MAX_PIPELINES:
        raise ConfigError(f"one server takes {MAX_PIPELINES} pipelines at most; start another")
    entries: dict[str, Entry] = {}
    for config in configs:
        if first := entries.get(name := config.pipeline_name):
            raise ConfigError(
                f"{origin(first.config)} and {origin(config)} are both named {name!r}; "
                "give each a `name` of its own"
            )
        entries[name] = Entry(name, config)
    return entries
