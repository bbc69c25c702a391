"""Stageline's own cut of a model, for the peers to run."""

from pathlib import Path

from benchmarks.plain import each_core
from benchmarks.workloads import Workload
from stageline.pipeline.config.configure import configure
from stageline.pipeline.planner.planner import make_plan
from stageline.pipeline.probe.trace import trace


def cut(workload: Workload, config: dict, folder: Path) -> list[dict]:
    """Each `Stage`, pinned if there are enough cores. Each reads all that the last wrote."""
    plan = make_plan(configure(config), folder)
    steps = trace(plan, list(workload.request.values()))
    specs: list[dict] = []
    for i, (stage, step) in enumerate(zip(plan.stages, steps, strict=True)):
        inputs, outputs = ({name: array.shape for name, array in own.items()} for own in step[:2])
        if specs:
            assert inputs.keys() == specs[-1]["outputs"].keys()
            inputs = specs[-1]["outputs"]
        cores = each_core()[i] if len(plan.stages) <= len(each_core()) else stage.replicas[0].cores
        specs.append(
            {"path": stage.part.path, "cores": cores, "inputs": inputs, "outputs": outputs}
        )
    return specs
