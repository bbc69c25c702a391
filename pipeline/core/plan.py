"""The Plan: everything that the runtime knows about a pipeline, as frozen data."""

import io
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from stageline.common.arrays import ABSENT, Array, DType, named_type, type_name, type_of
from stageline.pipeline.core.backends import BACKENDS, Backend, Precision
from stageline.pipeline.core.state import Decoder, Holding, StateTensor, TextFormat

# A size, or the name of a size that varies, or None for one that varies and has no name.
Dimension = int | str | None


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's name, type and shape."""

    name: str
    dtype: DType
    shape: tuple[Dimension, ...] | None  # None: any rank
    optional: bool = False  # a request may leave this input out
    default: bytes = field(default=b"", repr=False)  # what a model then gets, as a .npy file

    @property
    def fallback(self) -> Array:
        """The value of an optional input that is left out. A function has its own default."""
        return np.load(io.BytesIO(self.default), allow_pickle=False) if self.default else ABSENT

    def __str__(self) -> str:
        if self.shape is None:
            return type_name(self.dtype)
        sizes = ("?" if size is None else str(size) for size in self.shape)
        return f"{type_name(self.dtype)}[{', '.join(sizes)}]"

    def fits(self, shape: tuple[Dimension, ...] | None) -> bool:
        """Whether one tensor could have both this spec's shape and `shape`."""
        if shape == self.shape or self.shape is None or shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            ours == theirs or not (isinstance(ours, int) and isinstance(theirs, int))
            for ours, theirs in zip(self.shape, shape, strict=True)
        )

    def has_rows(self, array: Array) -> bool:
        """Whether this value of it has a first axis that may have any size."""
        return array.ndim > 0 and not (self.shape and isinstance(self.shape[0], int))

    def describe(self) -> dict[str, Any]:
        shape = None if self.shape is None else list(self.shape)
        described = {"name": self.name, "dtype": type_name(self.dtype), "shape": shape}
        return described | ({"optional": True} if self.optional else {})

    @classmethod
    def like(cls, name: str, array: Array) -> Self:
        """Any tensor of the array's type and rank."""
        return cls(name, type_of(array), (None,) * array.ndim)

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> Self:
        shape = None if described["shape"] is None else tuple(described["shape"])
        dtype = named_type(described["dtype"])
        return cls(described["name"], dtype, shape, described.get("optional", False))


@dataclass(frozen=True)
class Host:
    """A `stageline worker`."""

    address: str
    token_file: Path
    ca: Path | None = None
    timeout: float = field(default=600, compare=False, repr=False)  # it bounds a probe task

    def __str__(self) -> str:
        return self.address


@dataclass(frozen=True)
class Cluster:
    """A place in a Ray cluster: any node that has these resources."""

    address: str
    resources: tuple[tuple[str, float], ...]
    timeout: float = field(default=600, compare=False, repr=False)  # it bounds a probe task

    def __str__(self) -> str:
        return "the Ray cluster"


Site = Host | Cluster


@dataclass(frozen=True)
class Device:
    """A processor, as one back end numbers it."""

    kind: str  # a key of BACKENDS
    index: int = 0
    site: Site | None = None  # None: this machine

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.kind]

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.backend.is_gpu else self.kind


CPU = Device("cpu")  # this machine's processor


@dataclass(frozen=True)
class UserOperator:
    """What is known of an operator from `ops` without running the file that defines it.

    A library for ONNX Runtime does not list its operators, so it is one entry with no name.
    """

    path: str
    domain: str
    name: str
    returns: DType | None  # None: the type of its first input

    @property
    def is_library(self) -> bool:
        return not self.name


def libraries_of(ops: Iterable[UserOperator]) -> list[str]:
    return [each.path for each in ops if each.is_library]


@dataclass(frozen=True)
class Part:
    """A stage's computation: an ONNX file, or a function or class in a Python file."""

    path: str
    inputs: list[str]
    outputs: list[str]
    nodes: int = 0
    shapes: tuple[str, ...] = ()  # the inputs that follow from the request's shapes alone
    function: str = ""
    params: str = ""  # any keyword arguments of its function or class, as `plain` JSON
    script: bytes = field(default=b"", repr=False)  # the function's file, as it was when planned
    types: tuple[DType, ...] = ()  # the types of a function's outputs
    ops: tuple[UserOperator, ...] = ()  # the operators that its nodes use
    cache: str = ""  # a folder of kernels that were compiled beforehand
    seconds: float = 0.0  # between its results, as measured, if it has a measured cut
    holding: Holding | None = None  # only in the Plan that an instance runs

    @property
    def files(self) -> list[Path]:
        """Its model, and the file of that model's weights if there is one."""
        named = [] if self.function else [Path(self.path), Path(f"{self.path}.data")]
        return list(filter(Path.exists, named))


@dataclass(frozen=True)
class Provider:
    """One of ONNX Runtime's execution providers, with the options that the user gave it."""

    name: str
    options: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Placement:
    """The device, cores and settings with which one worker runs a part."""

    device: Device
    cores: list[int]  # empty: any
    threads: int = 1
    capture: bool = True
    precision: Precision = "fp32"
    strict: bool = False
    provider: Provider | None = None  # its worker is on a CPU, and drives that one's device

    @property
    def has_driver(self) -> bool:
        """Whether it holds a device of its own, which prepares for each shape anew."""
        return self.device.backend.is_gpu or self.provider is not None


@dataclass(frozen=True)
class StagePlan:
    """One stage. Tensors that travel with a request go by their number in its slot."""

    name: str
    part: Part
    replicas: list[Placement]
    reads: list[int]  # the tensor behind each of the part's inputs
    writes: list[int]
    timeout: float = math.inf  # seconds for one run
    memory: float = math.inf  # bytes that each replica may use

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(str(replica.device) for replica in self.replicas))

    @property
    def site(self) -> Site | None:
        return self.replicas[0].device.site

    def __str__(self) -> str:
        where = f" at {self.site}" if self.site else ""
        on = [provider.name] if (provider := self.replicas[0].provider) else self.devices
        return f"stage {self.name!r} ({', '.join(on)}{where})"


@dataclass(frozen=True)
class Plan:
    """A pipeline's stages, and the numbered tensors between them.

    The tensors of its `state` or its `decoder` are among its inputs and outputs like any other, so
    it can be measured, traced and stored as it is. Only the runtime keeps them in the stages.
    """

    name: str
    inputs: tuple[TensorSpec, ...]  # input i is tensor i
    outputs: tuple[TensorSpec, ...]
    results: tuple[int, ...]  # the tensor behind each output
    stages: tuple[StagePlan, ...]
    state: tuple[StateTensor, ...] = ()
    decoder: Decoder | None = None
    text: TextFormat | None = None  # it comes with a decoder
    origin: tuple[object, ...] = field(default=(), compare=False)  # it changes with a model's files

    @property
    def given(self) -> tuple[TensorSpec, ...]:
        """The inputs that callers give."""
        kept = {each.input for each in self.state}
        return () if self.decoder else tuple(s for s in self.inputs if s.name not in kept)

    @property
    def returned(self) -> tuple[TensorSpec, ...]:
        """The outputs that callers get."""
        kept = {each.output for each in self.state}
        return () if self.decoder else tuple(s for s in self.outputs if s.name not in kept)

    @property
    def placements(self) -> list[Placement]:
        return [replica for stage in self.stages for replica in stage.replicas]

    @property
    def replica_counts(self) -> list[int]:
        return [len(stage.replicas) for stage in self.stages]

    @property
    def hosts(self) -> list[Host]:
        return list(dict.fromkeys(s.site for s in self.stages if isinstance(s.site, Host)))

    def wires(self, stage: StagePlan) -> dict[str, str]:
        """Where each of a stage's inputs comes from, as `inputs` in a configuration would say."""
        sources = [spec.name for spec in self.inputs]
        for each in self.stages:
            # An output that is also an input or a constant is copied, into a tensor NAME@POSITION.
            sources += (re.sub(r"@\d+$", "", f"{each.name}.{name}") for name in each.part.outputs)
        given = set(self.given)
        kept = {i for i, spec in enumerate(self.inputs) if spec not in given}
        reads = zip(stage.part.inputs, stage.reads, strict=True)
        return {name: sources[tensor] for name, tensor in reads if tensor not in kept}
