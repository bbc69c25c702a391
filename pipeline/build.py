"""From a configuration to a bundle."""

import logging
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from stageline.pipeline import trials
from stageline.pipeline.arrayfile import write_arrays
from stageline.pipeline.atomic import replacing
from stageline.pipeline.bundle import archive
from stageline.pipeline.bundle.manifest import (
    KERNELS,
    SAMPLE,
    Manifest,
    StageRecord,
    weights_beside,
)
from stageline.pipeline.config import Config, stages_of
from stageline.pipeline.lab import Lab
from stageline.pipeline.params import take_out_weights
from stageline.pipeline.parcel import pack
from stageline.pipeline.plan import Plan, StagePlan
from stageline.pipeline.planning.cores import any_cpu
from stageline.pipeline.planning.placing import present_gpus
from stageline.pipeline.planning.planner import make_parts
from stageline.pipeline.planning.sample import ADVICE, Sampler
from stageline.pipeline.trace import trace
from stageline.proto.arrays import Array
from stageline.proto.errors import ConfigError, StageError

_OURS = {"written_by": "stageline build"}

log = logging.getLogger(__name__)


class Built(NamedTuple):
    files: list[Path]
    compiled: dict[str, list[str]]  # by stage: the devices that it has kernels for


def build(config: Config, output: Path, with_weights: bool) -> Built:
    try:
        if not with_weights:
            _check_replaceable(weights_beside(output))
        with tempfile.TemporaryDirectory(prefix="stageline-") as folder:
            return _build(config, output, with_weights, Path(folder))
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot write {output}: {error}") from error


def _build(config: Config, output: Path, with_weights: bool, work: Path) -> Built:
    (scratch := work / "scratch").mkdir()
    plan = make_parts(config, scratch)
    sample = Sampler(config.shapes, config.sample).whole(plan.inputs)
    compiled = _compile(_gathered(plan, work / "trial"), config, sample, work / KERNELS)

    files = {str(p.relative_to(work)): p for p in sorted(work.glob(f"{KERNELS}/*/*"))}
    if config.sample:
        write_arrays(files.setdefault(SAMPLE, work / SAMPLE), sample)
    if not with_weights:
        plan, weights = take_out_weights(plan, config, work / "bare")
    stages = []
    for i, stage in enumerate(plan.stages):
        parcel, wires = pack(stage.part), ("name", "reads", "writes", "keep")
        files |= {f"stages/{i}/{name}": path for name, path in parcel.files.items()}
        stages.append(
            StageRecord(part=parcel.record, **{key: getattr(stage, key) for key in wires})
        )
    keys = {k: v for k, v in config.given.items() if k not in ("devices", "sample", "weights")}
    manifest = Manifest.model_validate(
        {
            "config": keys | {"name": plan.name, "stages": stages_of(config.given)},
            "has_weights": with_weights,
            "inputs": [spec.describe() for spec in plan.inputs],
            "outputs": [spec.describe() for spec in plan.outputs],
            "results": plan.results,
            "stages": stages,
        }
    )
    log.info("writing %s", output)
    written = [output] if with_weights else [output, weights_beside(output)]
    with ExitStack() as stack:  # neither file is replaced until both are written
        partials = [stack.enter_context(replacing(path)) for path in written]
        archive.write(partials[0], manifest.model_dump(exclude={"format"}), files)
        if not with_weights:
            save_file(weights, partials[1], _OURS)
            shutil.copymode(*partials)
    return Built(written, compiled)


def _check_replaceable(weights: Path) -> None:
    """Its name is our choice, and may be that of the user's only copy of a checkpoint."""
    if not weights.exists():
        return
    with suppress(SafetensorError):
        file: Any = safe_open(weights, "numpy")
        if file.metadata() == _OURS:
            return
    raise ConfigError(f"{weights} is in the way, and is not from a build; choose another -o")


def _gathered(plan: Plan, folder: Path) -> Plan:
    """The plan on the CPU, with only those Python files that the bundle will have."""

    def gather(i: int, stage: StagePlan) -> StagePlan:
        parcel = pack(stage.part)
        if not parcel.record.has_python:
            return replace(stage, replicas=[any_cpu()])
        for name, path in parcel.files.items():
            (copy := folder / str(i) / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        part = replace(parcel.record.within(folder / str(i)), cache=stage.part.cache)
        return replace(stage, part=part, replicas=[any_cpu()])

    return replace(plan, stages=tuple(gather(*each) for each in enumerate(plan.stages)))


def _compile(
    plan: Plan, config: Config, sample: Mapping[str, Array], cache: Path
) -> dict[str, list[str]]:
    """Run the sample on the CPU, and then through each stage on each of its GPUs that is here."""
    log.info("running the sample")
    targets = present_gpus(config)
    try:
        steps = trace(plan, list(sample.values()))
    except StageError as error:
        in_python = any(each.name == error.stage and each.part.function for each in plan.stages)
        advice = "keep the files that it opens in a package beside it" if in_python else ADVICE
        problem = f"the sample fails on what the bundle would hold; {advice} ({error})"
        if config.shapes or config.sample or any(targets):
            raise ConfigError(problem) from error
        log.warning("%s", problem)  # the inputs were only our guess
        return {stage.name: [] for stage in plan.stages}
    for earlier in {stage.part.cache for stage in plan.stages}:
        if earlier and Path(earlier).is_dir():  # it is a bundle already, built on another machine
            shutil.copytree(earlier, cache)
    compiled: dict[str, list[str]] = {}
    for stage, step, placements in zip(plan.stages, steps, targets, strict=True):
        compiled[stage.name] = [str(placement.device) for placement in placements]
        for placement in placements:
            log.info("compiling stage %r for %s", stage.name, placement.device)
            with Lab(config.load_timeout) as lab:
                lab.call(trials.keep_cache_in, cache)
                try:
                    lab.attempt(trials.run, stage.part, placement, step.inputs)
                except ConfigError as error:
                    raise ConfigError(f"{replace(stage, replicas=[placement])}: {error}") from error
    return compiled
