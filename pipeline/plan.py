"""The Plan: everything that the runtime knows about a pipeline, as frozen data."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from stageline.proto.arrays import DType, named_type, type_name

# A size, or the name of a size that varies, or None for one that varies and has no name.
Dimension = int | str | None


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: DType
    shape: tuple[Dimension, ...] | None  # None: any rank

    def __str__(self) -> str:
        if self.shape is None:
            return type_name(self.dtype)
        sizes = ("?" if size is None else str(size) for size in self.shape)
        return f"{type_name(self.dtype)}[{', '.join(sizes)}]"

    def fits(self, shape: tuple[Dimension, ...] | None) -> bool:
        """Whether one tensor could have both this spec's shape and `shape`."""
        if self.shape is None or shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            ours == theirs or not (isinstance(ours, int) and isinstance(theirs, int))
            for ours, theirs in zip(self.shape, shape, strict=True)
        )

    def describe(self) -> dict[str, Any]:
        shape = None if self.shape is None else list(self.shape)
        return {"name": self.name, "dtype": type_name(self.dtype), "shape": shape}

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> Self:
        shape = None if described["shape"] is None else tuple(described["shape"])
        return cls(described["name"], named_type(described["dtype"]), shape)


@dataclass(frozen=True)
class Device:
    kind: str
    index: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.index}"


@dataclass(frozen=True)
class StagePlan:
    """One stage. Tensors that travel with a request go by their number in its slot."""

    name: str
    device: Device
    capture: bool
    cores: list[int]
    threads: int
    model: str  # the path of the stage's own ONNX file
    nodes: int
    inputs: dict[str, int]  # by their names in that file
    outputs: dict[str, int]
    keep: list[int]  # the earlier tensors that the outputs must not overwrite

    def __str__(self) -> str:
        return f"stage {self.name!r} ({self.device})"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"device": Device(**fields["device"])})


@dataclass(frozen=True)
class Plan:
    name: str
    inputs: tuple[TensorSpec, ...]  # input i is tensor i
    outputs: tuple[TensorSpec, ...]
    results: tuple[int, ...]  # the tensor behind each output
    stages: tuple[StagePlan, ...]

    @property
    def tensors(self) -> int:
        return len(self.inputs) + sum(len(stage.outputs) for stage in self.stages)
