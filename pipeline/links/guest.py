"""The far end of a link: the one stage that this process runs for a pipeline elsewhere."""

import time
from collections.abc import Sequence
from pathlib import Path

from stageline.pipeline.links.link import Reply, Task
from stageline.pipeline.ort import explain
from stageline.pipeline.partition.reader import read_model
from stageline.pipeline.plan import Part, Placement
from stageline.pipeline.stages import load_stage
from stageline.pipeline.stages.stage import Kept, Stage
from stageline.pipeline.ticket import Hello, outcome_of
from stageline.proto.arrays import Array

_stage: Stage


def load(part: Part, placement: Placement) -> Reply:
    global _stage
    try:
        if not part.function:
            read_model(Path(part.path))  # which refuses one that names files outside its folder
        _stage = load_stage(part, placement)
    except Exception as error:
        return Reply(outcome_of(error), explain(error))
    return Reply("skipped", hello=Hello.of(_stage))


def do(task: Task, inputs: Sequence[Array]) -> Reply:
    started = time.monotonic()
    try:
        if task != "run":
            return Reply("skipped", kernels=_stage.time_nodes(inputs) if task == "time" else ())
        mode, copy = _stage.run(inputs, kept := Kept())
    except Exception as error:  # the request fails alone
        return Reply(outcome_of(error), explain(error), time.monotonic() - started)
    return Reply(mode, "", time.monotonic() - started - copy, copy, kept.arrays)
