"""From a configuration to a bundle."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError, StageError
from stageline.pipeline.bundle import archive
from stageline.pipeline.bundle.artifact import pack
from stageline.pipeline.bundle.manifest import (
    KERNELS,
    SAMPLE,
    TOKENIZER,
    Manifest,
    StageRecord,
    TensorRecord,
    weights_beside,
)
from stageline.pipeline.config.keys import Config, stages_of
from stageline.pipeline.core import memo
from stageline.pipeline.core.arrayfile import write_arrays
from stageline.pipeline.core.atomic import replacing
from stageline.pipeline.core.cores import any_cpu
from stageline.pipeline.core.plan import Plan, StagePlan
from stageline.pipeline.planner.params import take_out_weights
from stageline.pipeline.planner.placing import present_gpus
from stageline.pipeline.planner.planner import make_parts
from stageline.pipeline.planner.sample import ADVICE, sample_of
from stageline.pipeline.probe import tasks
from stageline.pipeline.probe.offline import calls_a_service, go_offline
from stageline.pipeline.probe.process import ProbeProcess
from stageline.pipeline.probe.trace import StageTrace, trace
from stageline.pipeline.stages import python

_OURS = {"written_by": "stageline build"}

log = logging.getLogger(__name__)


class Built(NamedTuple):
    """What a build wrote."""

    files: list[Path]
    compiled: dict[str, list[str]]  # by stage: the devices that it has kernels for


def build(config: Config, output: Path, with_weights: bool) -> Built:
    if config.rebalance:
        raise ConfigError("a bundle's cuts are settled, so it cannot have `rebalance`; remove that")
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
    sample = sample_of(plan, config)
    steps = _run_sample(_gathered(plan, work / "gathered"), config, sample)
    _check_offline(plan, config, steps, work / "offline")
    compiled = _compile(plan, config, steps, work / KERNELS)

    kernels = (p for p in sorted(work.glob(f"{KERNELS}/*/*")) if p.parent.name != memo.KIND)
    files = {str(path.relative_to(work)): path for path in kernels}
    if config.sample:
        given = {spec.name: sample[spec.name] for spec in plan.given}
        write_arrays(files.setdefault(SAMPLE, work / SAMPLE), given)
    if plan.text:
        files[TOKENIZER] = Path(plan.text.tokenizer)
    if not with_weights:
        plan, weights = take_out_weights(plan, config, work / "bare")
    stages = []
    for i, stage in enumerate(plan.stages):
        artifact, wires = pack(stage.part), ("name", "reads", "writes")
        files |= {f"stages/{i}/{name}": path for name, path in artifact.files.items()}
        stages.append(
            StageRecord(part=artifact.record, **{key: getattr(stage, key) for key in wires})
        )
    keys = {k: v for k, v in config.given.items() if k not in ("devices", "sample", "weights")}
    manifest = Manifest.model_validate(
        {
            "config": keys | {"name": plan.name, "stages": stages_of(config.given)},
            "has_weights": with_weights,
            "inputs": [*map(TensorRecord.of, plan.inputs)],
            "outputs": [*map(TensorRecord.of, plan.outputs)],
            "results": plan.results,
            "stages": stages,
            "state": plan.state,
            "decoder": plan.decoder,
            "text": plan.text and replace(plan.text, tokenizer=TOKENIZER),
        }
    )
    log.info("writing %s", output)
    written = [output] if with_weights else [output, weights_beside(output)]
    with ExitStack() as stack:  # neither file is replaced until both are written
        partials = [stack.enter_context(replacing(path)) for path in written]
        archive.write(partials[0], manifest.model_dump(exclude_defaults=True), files)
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
        artifact = pack(stage.part)
        if not artifact.record.has_code:
            return replace(stage, replicas=[any_cpu()])
        for name, path in artifact.files.items():
            (copy := folder / str(i) / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        part = replace(artifact.record.within(folder / str(i)), cache=stage.part.cache)
        return replace(stage, part=part, replicas=[any_cpu()])

    return replace(plan, stages=tuple(gather(*each) for each in enumerate(plan.stages)))


def _run_sample(plan: Plan, config: Config, sample: Mapping[str, Array]) -> list[StageTrace]:
    """There are no steps if a guessed sample fails and nothing needs it."""
    log.info("running the sample")
    try:
        return trace(plan, list(sample.values()))
    except StageError as error:
        in_python = any(each.name == error.stage and each.part.function for each in plan.stages)
        advice = "keep the files that it opens in a package beside it" if in_python else ADVICE
        problem = f"the sample fails on what the bundle would hold; {advice} ({error})"
        if config.shapes or config.sample or any(present_gpus(config)):
            raise ConfigError(problem) from error
        log.warning("%s", problem)  # the inputs were only our guess
        return []


def _check_offline(plan: Plan, config: Config, steps: Sequence[StageTrace], folder: Path) -> None:
    """Fresh copies of the Python files have to start without a network or this machine's caches."""

    def offline(function: Callable[..., object], *arguments: object) -> object:
        with ProbeProcess(config.load_timeout) as probe:
            probe.call(go_offline, Path(tempfile.mkdtemp(dir=folder)))
            return probe.call(function, *arguments)

    for i, stage in enumerate(_gathered(plan, folder).stages):
        part = stage.part
        call = (part, steps[i].inputs) if part.function and steps else None
        try:
            if call:
                offline(python.call, *call)
            elif part.function:
                offline(python.prepare, part)
            elif part.ops:
                offline(tasks.list_operators, [op.path for op in part.ops])
        except ConfigError as error:
            if not (call and offline(calls_a_service, *call)):
                raise ConfigError(
                    f"stage {stage.name!r} would not start on a machine without a network; keep "
                    f"what its Python downloads or opens in a package beside it ({error})"
                ) from error
            log.warning(
                "stage %r uses the network for every request, so the bundle will not run offline",
                stage.name,
            )


def _compile(
    plan: Plan, config: Config, steps: Sequence[StageTrace], cache: Path
) -> dict[str, list[str]]:
    """Run the sample through each stage on each of its GPUs that is here."""
    for earlier in {stage.part.cache for stage in plan.stages}:
        if earlier and Path(earlier).is_dir():  # it is a bundle already, built on another machine
            shutil.copytree(earlier, cache)
    compiled: dict[str, list[str]] = {}
    for i, (stage, placements) in enumerate(zip(plan.stages, present_gpus(config), strict=True)):
        compiled[stage.name] = [str(placement.device) for placement in placements]
        for placement in placements:
            log.info("compiling stage %r for %s", stage.name, placement.device)
            with ProbeProcess(config.load_timeout) as probe:
                probe.call(tasks.keep_cache_in, cache)
                try:
                    probe.run(tasks.run, stage.part, placement, steps[i].inputs)
                except ConfigError as error:
                    raise ConfigError(f"{replace(stage, replicas=[placement])}: {error}") from error
    return compiled
