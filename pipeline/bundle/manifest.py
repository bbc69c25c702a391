"""A bundle's manifest: a configuration, and its Plan less the devices and cores of any machine."""

import base64
import io
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError

from stageline.pipeline.bundle.archive import Archive, opened
from stageline.pipeline.bundle.artifact import PartRecord, Record, TypeName
from stageline.pipeline.core.arrayfile import load_arrays
from stageline.pipeline.core.plan import Dimension, Plan, StagePlan, TensorSpec
from stageline.pipeline.core.state import Decoder, StateTensor, TextFormat

SAMPLE, KERNELS, TOKENIZER = "sample.npz", "kernels", "tokenizer.json"


class TensorRecord(Record):
    """A `TensorSpec` as JSON."""

    name: str
    dtype: TypeName
    shape: list[Dimension] | None
    optional: bool = False
    default: str = ""  # in base64

    @classmethod
    def of(cls, spec: TensorSpec) -> Self:
        return cls(**spec.describe(), default=base64.b64encode(spec.default).decode())

    @property
    def spec(self) -> TensorSpec:
        spec = TensorSpec.from_description(self.model_dump())
        return replace(spec, default=base64.b64decode(self.default))


class StageRecord(Record):
    """A `StagePlan` as JSON, without its replicas."""

    name: str
    part: PartRecord  # its paths start from stages/NUMBER
    reads: list[int]
    writes: list[int]
    keep: list[int] = Field([], exclude=True)  # format 1 may have it, but it follows from those


class Manifest(Record):
    """The content of `manifest.json`."""

    format: int = 1
    config: dict[str, Any]
    has_weights: bool
    inputs: list[TensorRecord]
    outputs: list[TensorRecord]
    results: list[int]
    stages: list[StageRecord]
    state: tuple[StateTensor, ...] = ()
    decoder: Decoder | None = None
    text: TextFormat | None = None  # its tokenizer is the archive's TOKENIZER

    @classmethod
    def read(cls, archive: Archive) -> Self:
        try:
            return cls.model_validate(archive.manifest)
        except ValidationError as errors:
            error = errors.errors()[0]
            place = ".".join(map(str, error["loc"]))
            raise ValueError(f"{place} in its manifest is wrong: {error['msg']}") from None


def weights_beside(bundle: Path) -> Path:
    """Where the weights are that a bundle leaves out."""
    return bundle.with_suffix(".safetensors")


def read_config(path: Path) -> dict[str, Any]:
    """The keys that the bundle was built with."""
    with opened(path) as archive:
        manifest = Manifest.read(archive)
        keys = dict(manifest.config)
        if SAMPLE in archive.names:
            keys["sample"] = load_arrays(io.BytesIO(archive.read(SAMPLE)))
    if not manifest.has_weights:
        keys["weights"] = str(weights_beside(path.absolute()))
    return keys


def unpack(path: Path, folder: Path) -> Plan:
    """A plan whose stages have no replicas yet, and its files in `folder`."""
    with opened(path) as archive:
        manifest = Manifest.read(archive)
        archive.unpack(folder)
    stages = []
    for i, stage in enumerate(manifest.stages):
        part = replace(stage.part.within(folder / f"stages/{i}"), cache=str(folder / KERNELS))
        stages.append(StagePlan(stage.name, part, [], stage.reads, stage.writes))
    text = manifest.text and replace(manifest.text, tokenizer=str(folder / TOKENIZER))
    return Plan(
        path.stem,
        tuple(each.spec for each in manifest.inputs),
        tuple(each.spec for each in manifest.outputs),
        tuple(manifest.results),
        tuple(stages),
        manifest.state,
        manifest.decoder,
        text,
    )
