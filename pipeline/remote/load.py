"""What another machine is told. It comes from the network, so it is only ever JSON."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from stageline.pipeline.bundle.artifact import Digest, PartRecord, Record, Relative, StageArtifact
from stageline.pipeline.config.keys import MAX_STAGES, MAX_WORKERS
from stageline.pipeline.core.backends import BACKENDS, Precision
from stageline.pipeline.core.plan import Device, Placement, Provider
from stageline.pipeline.core.topology import Topology
from stageline.pipeline.worker.protocol import MAX_SLOTS

PROTOCOL = 6  # a pipeline and its hosts need the same
_MAX_TENSORS = 100_000
_SETTINGS = "cores", "threads", "capture", "precision", "strict", "provider"  # of a Placement
OTHER_VERSION = "has another version; install the same on both"


class JoinRequest(Record):
    """A host's share in an instance."""

    topology: Topology
    machine: Annotated[int, Field(ge=1)]
    slots: Annotated[int, Field(ge=0, le=MAX_SLOTS)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        nodes = self.topology.nodes
        if len(nodes) > MAX_STAGES or sum(max(1, node.replicas) for node in nodes) > MAX_WORKERS:
            raise ValueError("it has too many stages or workers")
        if not 0 <= self.topology.inputs <= self.topology.tensors <= _MAX_TENSORS:
            raise ValueError(f"it has over {_MAX_TENSORS:,} tensors")
        return self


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
    provider: Provider | None

    @classmethod
    def of(cls, artifact: StageArtifact, placement: Placement) -> Self:
        settings = {key: getattr(placement, key) for key in _SETTINGS}
        device = {"kind": placement.device.kind, "index": placement.device.index}
        return cls.model_validate(
            {"part": artifact.record, "files": artifact.digests()} | device | settings
        )

    @property
    def is_code(self) -> bool:
        """A provider's options count too, as they can name a library to load or a file to write."""
        return self.part.has_code or bool(self.provider and self.provider.options)

    @property
    def placement(self) -> Placement:
        settings = {key: getattr(self, key) for key in _SETTINGS}
        return Placement(Device(self.kind, self.index), **settings)
