"""From a `Config` to an engine that is loaded and warm."""

import atexit
import logging
import os
from contextlib import ExitStack, closing
from functools import partial

from stageline.common.errors import ConfigError
from stageline.common.waiting import uninterrupted
from stageline.pipeline.config.keys import Config
from stageline.pipeline.planner.placing import Placed, place
from stageline.pipeline.planner.planner import make_plan
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.files import StageFiles
from stageline.pipeline.runtime.instance import Handover
from stageline.pipeline.runtime.version import Version

log = logging.getLogger(__name__)


def start(config: Config, line: list[Placed] | None = None) -> Engine:
    """If this raises, even KeyboardInterrupt, nothing is left running or on disk."""
    owner = os.getpid()

    def remove_at_exit() -> None:
        if os.getpid() == owner:  # the program has not waited for this thread
            files.close()

    def stop_at_exit() -> None:
        if os.getpid() == owner:  # a forked child has our exit handlers, but not our workers
            engine.stop(timeout=0)

    def forget() -> None:
        if engine.ended:
            atexit.unregister(stop_at_exit)

    with ExitStack() as undo:
        try:
            line = line or place(config)
            files = undo.enter_context(closing(StageFiles()))
            atexit.register(remove_at_exit)
            undo.callback(atexit.unregister, remove_at_exit)
            plan = make_plan(config, folder := files.new_folder(), line)
            files.hold()
            engine = Engine(Version.of(plan, config, line, folder), files)
        except OSError as error:
            raise ConfigError(f"cannot prepare the stages: {error}") from error
        undo.callback(engine.stop, timeout=0)
        atexit.register(stop_at_exit)
        atexit.unregister(remove_at_exit)
        engine.changed.listeners.add(forget)
        log.info("loading %s", ", ".join(map(str, plan.stages)))
        uninterrupted(partial(engine.switch, engine.version, Handover(beside=True)))
        undo.pop_all()
    return engine
