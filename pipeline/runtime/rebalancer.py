"""Watches the stages' live times and their hosts, and has the model cut again where that pays."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stageline.common.errors import ConfigError, PipelineStopped
from stageline.common.waiting import Wait
from stageline.pipeline import remote
from stageline.pipeline.core.plan import CPU, Host, Plan
from stageline.pipeline.planner.placing import Placed
from stageline.pipeline.planner.sharing import sharing, slowed, without
from stageline.pipeline.runtime.balance import Balance, Move, Seconds
from stageline.pipeline.runtime.switching import Switcher
from stageline.pipeline.runtime.version import Version

_MIN_RUNS = 8  # of each stage, in one reading

log = logging.getLogger(__name__)


class _Totals(NamedTuple):
    """A stage's runs and seconds since the start."""

    runs: int
    seconds: float


class Rebalancer:
    """The mover of a pipeline's cuts. With `rebalance`, it has a thread until the end."""

    def __init__(self, switcher: Switcher) -> None:
        self._switcher, self._engine = switcher, switcher.engine
        self._turn = threading.Lock()
        self._watching = threading.Lock()  # taken once, and for good
        self._begin(self._engine.version)
        self._engine.changed.listeners.add(self._watch_if_asked)
        self._watch_if_asked()

    def rebalance(self) -> bool:
        """Move cuts by the times since the last look. Returns whether any has moved."""
        self._engine.check_open()
        with self._turn:
            if self._follow().config.bundle:
                raise ConfigError("a bundle's cuts are settled; rebalance() needs its YAML file")
            live = self._read()
            return bool(live and self._consider(live))

    def _begin(self, version: Version) -> None:
        self._config, self._away = version.config, set[Host]()
        self._last_warning = ""
        self._start_over(version.line)

    def _start_over(self, line: list[Placed]) -> None:
        self._line, self._balance = line, Balance(sharing([each.config for each in line]))
        self._forget_times()

    def _forget_times(self) -> None:
        self._totals = _totals(self._engine.version)
        self._earlier: Seconds | None = None

    def _follow(self) -> Version:
        """What was learnt before a reload no longer holds."""
        if (version := self._engine.version).config is not self._config:
            self._begin(version)
        return version

    def _watch_if_asked(self) -> None:
        if self._engine.config.rebalance and self._watching.acquire(blocking=False):
            threading.Thread(target=self._watch, name="stageline-rebalancer", daemon=True).start()

    def _watch(self) -> None:
        """It reads twice in a period, and in time to find a host away before that is fatal."""
        engine = self._engine

        def is_interrupted() -> bool:
            return bool(engine.refusal) or engine.config is not config

        while not engine.refusal:
            config = engine.config
            keys = config.rebalance
            period = min(keys.every, config.load_timeout / 4) if keys else math.inf
            if not Wait(period / 2).until(is_interrupted, engine.changed, engine.refusing):
                with self._turn, self._warning_once():
                    self._follow()
                    self._look(period)

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except PipelineStopped:
            pass
        except ConfigError as error:
            if self._last_warning != (warning := str(error)):
                log.warning("the cuts cannot move: %s", warning)
            self._last_warning = warning

    def _look(self, period: float) -> None:
        self._follow_hosts(period)
        if not (live := self._read()):
            return
        earlier, self._earlier = self._earlier, live
        # Speeds that are still changing would make a good move look bad.
        if earlier and self._balance.agree(earlier, live):
            self._earlier = None
            self._consider({name: (earlier[name] + live[name]) / 2 for name in live})

    def _read(self) -> Seconds | None:
        """The seconds between each stage's results, if it has had enough runs since last time."""
        if (version := self._engine.version).config is not self._config:  # just reloaded
            return None
        totals, live = _totals(version), {}
        for stage in version.plan.stages:
            now, then = totals[stage.name], self._totals.get(stage.name, _Totals(0, 0))
            if (runs := now.runs - then.runs) < _MIN_RUNS:
                return None
            live[stage.name] = (now.seconds - then.seconds) / runs / len(stage.replicas)
        self._totals = totals
        return live

    def _consider(self, live: Seconds) -> bool:
        version, *earlier = self._engine.versions  # which still have sequences, and their memory
        if earlier or version.config is not self._config:
            return False
        if not (move := self._balance.look(version.plan, live)):
            return False
        try:
            moved = self._move(slowed(self._line, move.slowdowns), move)
        except ConfigError:
            self._balance.dismiss(move)
            raise
        (self._balance.note if moved or move.is_undo else self._balance.dismiss)(move)
        return moved

    def _move(self, line: list[Placed], move: Move) -> bool:
        def pays(new: Plan) -> bool:
            return _cuts(new) != _cuts(self._engine.plan) and self._balance.pays(move, new)

        return self._recut(line, move.reason, pays)

    def _follow_hosts(self, patience: float) -> None:
        version = self._engine.version
        out = {site for site in self._engine.sites_out_for(patience) if isinstance(site, Host)}
        if (away := {each for each in out | self._away if not _answers(each)}) == self._away:
            return
        reasons = [f"{each} is away" for each in away - self._away]
        reasons += [f"{each} is back" for each in self._away - away]
        gone = {each.config.name for each in version.line if each.replicas[0].device.site in away}
        line = without(version.line, gone)
        if self._recut(line, " and ".join(reasons), is_stuck=not away <= self._away):
            self._away = away
            self._start_over(line)

    def _recut(
        self,
        line: list[Placed],
        reason: str,
        pays: Callable[[Plan], bool] = lambda _: True,
        is_stuck: bool = False,
    ) -> bool:
        before = self._engine.plan
        if moved := self._switcher.recut(self._config, line, pays, is_stuck):
            shown = _shown(before), _shown(after := self._engine.plan)
            log.info("%r has moved its cuts from %s to %s, as %s", after.name, *shown, reason)
            self._forget_times()
            self._last_warning = ""
        return moved


def _totals(version: Version) -> dict[str, _Totals]:
    """Not the copying to another machine, which takes no less time for fewer nodes."""
    totals = {}
    for stage, counts in zip(version.plan.stages, version.metrics.stages, strict=True):
        _, computing, copying = zip(*counts.phases.copy().values(), strict=True)
        seconds = sum(each.sum for each in computing + (() if stage.site else copying))
        totals[stage.name] = _Totals(sum(each.count for each in computing), seconds - counts.shared)
    return totals


def _answers(host: Host) -> bool:
    try:
        remote.survey(host, CPU.kind)
    except ConfigError:
        return False
    return True


def _cuts(plan: Plan) -> list[list[str]]:
    return [stage.part.outputs for stage in plan.stages]


def _shown(plan: Plan) -> str:
    return "+".join(str(each.part.nodes) for each in plan.stages if each.part.nodes) + " nodes"
