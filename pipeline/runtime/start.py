"""From a `Config` to an engine that is loaded and warm."""

import atexit
import logging
import os
from contextlib import ExitStack, closing
from functools import partial

from stageline.common.errors import ConfigError
from stageline.common.waiting import uninterrupted
from stageline.pipeline.config.keys import Config
from stageline.pipeline.planner.planner import make_plan
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.files import StageFiles

log = logging.getLogger(__name__)


def start(config: Config) -> Engine:
    """If this raises, even KeyboardInterrupt, nothing is left running or on disk."""
    owner = os.getpid()

    def stop_at_exit() -> None:
        if os.getpid() == owner:  # a forked child has our exit handlers, but not our workers
            engine.stop(timeout=0)

    def forget() -> None:
        if engine.ended:
            atexit.unregister(stop_at_exit)

    with ExitStack() as undo:
        try:
            files = undo.enter_context(closing(StageFiles()))
            plan = make_plan(config, files.folder)
            files.hold()
            engine = Engine(plan, config, files)
        except OSError as error:
            raise ConfigError(f"cannot prepare the stages: {error}") from error
        undo.callback(engine.stop, timeout=0)
        atexit.register(stop_at_exit)
        engine.changed.listeners.add(forget)
        log.info("loading %s", ", ".join(map(str, plan.stages)))
        uninterrupted(partial(engine.switch, plan, beside=True))
        undo.pop_all()
    return engine
