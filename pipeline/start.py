"""From a `Config` to a pipeline that is loaded and warm."""

import atexit
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from stageline.pipeline.calls import infer
from stageline.pipeline.config import Config
from stageline.pipeline.planning.planner import make_plan
from stageline.pipeline.planning.sample import ADVICE, Sampler
from stageline.pipeline.rows import check_rows
from stageline.pipeline.runtime.engine import Unsupported
from stageline.pipeline.runtime.pool import Pool
from stageline.pipeline.runtime.supervisor import Supervisor
from stageline.proto.arrays import Array
from stageline.proto.errors import ConfigError, InputError, PipelineStopped, StageError
from stageline.proto.waiting import Wait

log = logging.getLogger(__name__)


def start(config: Config) -> tuple[Supervisor, Path]:
    """Also gives the folder that lasts as long as the pipeline.

    If this raises, even KeyboardInterrupt, nothing is left running or on disk.
    """
    owner = os.getpid()

    def stop_at_exit() -> None:
        if os.getpid() == owner:  # a forked child has our exit handlers, but not our workers
            supervisor.stop(timeout=0)

    with ExitStack() as resources:
        try:
            # Not a TemporaryDirectory, which a forked child would remove when it exits.
            folder = tempfile.mkdtemp(prefix="stageline-")
            resources.callback(shutil.rmtree, folder, ignore_errors=True)
            resources.callback(atexit.unregister, stop_at_exit)
            plan = make_plan(config, Path(folder))
            sample = Sampler(config.shapes, config.sample).whole(plan.inputs)
            log.info("loading %s", ", ".join(map(str, plan.stages)))
            supervisor = Supervisor(plan, config, resources)
        except OSError as error:
            raise ConfigError(f"cannot prepare the stages: {error}") from error
    try:
        atexit.register(stop_at_exit)
        supervisor.wait_until_loaded()
        _warm_up(supervisor, sample, config)
        if batching := config.batching:
            check_rows(supervisor.engine, sample, config)
            supervisor.engine.pool = Pool(batching.max_size, batching.max_wait, config.queue.depth)
        supervisor.engine.end_warm_up()
    except BaseException:
        supervisor.stop(timeout=0)
        raise
    return supervisor, Path(folder)


def _warm_up(supervisor: Supervisor, sample: Mapping[str, Array], config: Config) -> None:
    """Run the sample, so that kernels are compiled and its shapes captured."""
    log.info("warming up")
    try:
        infer(supervisor.engine, sample, Wait(config.load_timeout))
    except TimeoutError:
        late = f"the first run took over {config.load_timeout:g} s; raise `load_timeout`"
        raise ConfigError(late) from None
    except (Unsupported, InputError, PipelineStopped) as error:
        raise ConfigError(str(error)) from error
    except StageError as error:
        shapes = {name: list(array.shape) for name, array in sample.items()}
        problem = f"the warm-up run with {shapes} failed; {ADVICE} ({error})"
        # Only a run shows all that a GPU stage cannot do, so it is not taken on trust.
        on_gpu = any(stage.devices != ["cpu"] for stage in supervisor.engine.plan.stages)
        if config.shapes or config.sample or on_gpu or supervisor.failure:
            raise ConfigError(problem) from error
        log.warning("%s", problem)  # the inputs were only our guess
