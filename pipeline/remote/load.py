"""What another machine is told of a stage. It comes from the network, so it is only ever JSON."""

from typing import Annotated, Self

from pydantic import Field

from stageline.pipeline.bundle.artifact import Digest, PartRecord, Record, Relative, StageArtifact
from stageline.pipeline.core.backends import BACKENDS, Precision
from stageline.pipeline.core.plan import Device, Placement

PROTOCOL = 3


class LoadRequest(Record):
    """A stage to load: its part, its files' digests and its placement."""

    part: PartRecord
    files: Annotated[dict[Relative, Digest], Field(max_length=10_000)]
    kind: Annotated[str, Field(pattern=f"^({'|'.join(BACKENDS)})$")]
    index: Annotated[int, Field(ge=0)]
    cores: list[int]
    threads: Annotated[int, Field(ge=1, le=1024)]
    capture: bool
    precision: Precision
    strict: bool

    @classmethod
    def of(cls, artifact: StageArtifact, placement: Placement) -> Self:
        settings = {key: getattr(placement, key) for key in _SETTINGS}
        device = {"kind": placement.device.kind, "index": placement.device.index}
        return cls.model_validate(
            {"part": artifact.record, "files": artifact.digests()} | device | settings
        )

    @property
    def placement(self) -> Placement:
        settings = {key: getattr(self, key) for key in _SETTINGS}
        return Placement(Device(self.kind, self.index), **settings)


_SETTINGS = "cores", "threads", "capture", "precision", "strict"
