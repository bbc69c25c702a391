"""From a `Config` to a `Plan`."""

from functools import partial
from pathlib import Path

from stageline.pipeline.config import Config
from stageline.pipeline.partition.assign import Cut
from stageline.pipeline.plan import Plan, StagePlan
from stageline.pipeline.planning.cores import Demand, cpu_quota, share_cores, usable_cores
from stageline.pipeline.planning.devices import choose_devices
from stageline.pipeline.planning.parts import make_parts
from stageline.pipeline.planning.sample import make_sample
from stageline.pipeline.planning.wiring import Source, Wiring, wire_chain, wire_cut


def make_plan(config: Config, folder: Path) -> Plan:
    """The plan's stage files are written into `folder`."""
    line = config.line
    devices = choose_devices(line)
    demands = [
        Demand(stage.name, device.kind == "cpu", stage.cores, stage.threads)
        for stage, device in zip(line, devices, strict=True)
    ]
    shares = share_cores(demands, usable_cores(), cpu_quota())
    wiring = _wire(config, folder)
    number = wiring.numbers()
    stages = (
        StagePlan(
            name=line[i].name,
            device=devices[i],
            capture=line[i].capture,
            cores=shares[i].cores,
            threads=shares[i].threads,
            model=str(part.path),
            nodes=part.nodes,
            inputs={name: number[source] for name, source in wiring.feeds[i].items()},
            outputs={name: number[Source(i, name)] for name in part.outputs},
            keep=sorted(number[source] for source in wiring.kept(i)),
        )
        for i, part in enumerate(wiring.parts)
    )
    return Plan(
        name=config.name or Path(config.model or line[0].model or "").stem,
        inputs=tuple(wiring.inputs),
        outputs=tuple(spec for spec, _ in wiring.outputs),
        results=tuple(number[source] for _, source in wiring.outputs),
        stages=tuple(stages),
    )


def _wire(config: Config, folder: Path) -> Wiring:
    line = config.line
    sample_for = partial(make_sample, shapes=config.shapes, given=config.sample)
    if config.model:
        cuts = [Cut(stage.name, stage.until) for stage in line]
        return wire_cut(make_parts(config.model, cuts, folder / "cut", sample_for))
    models = [
        make_parts(str(stage.model), [Cut(stage.name)], folder / str(i), sample_for)
        for i, stage in enumerate(line)
    ]
    return wire_chain(line, models, config.outputs)
