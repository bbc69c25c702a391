"""The keys of `pipeline.yaml`, and the rules that need no model to check."""

import os
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from stageline.pipeline import values
from stageline.pipeline.hub import is_url
from stageline.pipeline.plan import Device, Precision
from stageline.pipeline.values import TcpAddress, UnixAddress
from stageline.proto.errors import suggest

MAX_STAGES = 64
MAX_WORKERS = 128


def refuse(problem: str, *place: str | int) -> PydanticCustomError:
    """An error about the key at `place`, counted from the section that raises it."""
    return PydanticCustomError("key", "{problem}", {"problem": problem, "place": place})


def listed(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {value}")
    return value


def _path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path) or not value:
        raise ValueError(f"expected the path of a file, not {value!r}")
    assert info.context, "paths are relative to the folder in the context"
    return Path(info.context["folder"], os.path.expanduser(value))


def _model(value: object, info: ValidationInfo) -> str:
    return str(value if is_url(str(value)) else _path(value, info))


def parse_sample(value: object, info: ValidationInfo) -> Path | dict[str, Any]:
    return value if isinstance(value, dict) else _path(value, info)


class Function(NamedTuple):
    path: Path
    name: str


def _function(value: object, info: ValidationInfo) -> Function:
    file, _, name = str(value).rpartition(":")
    if not file.endswith(".py") or not name.strip().isidentifier():
        raise ValueError(f"{value!r} is not FILE.py:FUNCTION, such as steps.py:tokenize")
    return Function(_path(file, info), name.strip())


def _stage_name(name: str) -> str:
    if "." in name:
        raise ValueError(f"{name!r} has a dot, which is kept for `stage.output`; leave it out")
    return name


Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, BeforeValidator(_not_bool), Field(ge=1, le=1024)]
Size = Annotated[ByteSize, BeforeValidator(_not_bool), Field(gt=0)]
Sizes = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=32)]
Duration = Annotated[float, PlainValidator(values.parse_duration)]
Period = Annotated[Duration, Field(gt=0)]
File = Annotated[Path, PlainValidator(_path)]
Model = Annotated[str, PlainValidator(_model)]
Choices = Annotated[
    list[Annotated[Device, PlainValidator(values.parse_device)]],
    BeforeValidator(listed),
    Field(min_length=1),
]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: object) -> object:
        if not isinstance(given, dict):
            found = "nothing" if given is None else "a list" if isinstance(given, list) else given
            raise ValueError(f"expected keys ({', '.join(cls.model_fields)}), but found {found}")
        for key in given:
            if key not in cls.model_fields:
                homes = [home for home, section in _HOMES.items() if key in section.model_fields]
                hints = [f"it belongs {home}" for home in homes]
                if not homes or get_close_matches(str(key), cls.model_fields, cutoff=0.8):
                    hints.append(suggest(str(key), cls.model_fields))
                raise refuse(f"unknown key; {'; or '.join(hints)}", key)
        return given


class StageConfig(Section):
    name: Annotated[Name, AfterValidator(_stage_name)] = ""
    device: Choices = Field(default=[Device("cpu")])
    until: Annotated[list[Name], BeforeValidator(listed), Field(min_length=1)] = []
    capture: bool = True
    precision: Annotated[Precision, BeforeValidator(lambda v: str(v).lower())] = "fp32"
    strict: bool = False
    cores: Annotated[tuple[int, ...], PlainValidator(values.parse_cores)] | None = None
    threads: Count | None = None
    replicas: Annotated[int | list[Device], PlainValidator(values.parse_replicas)] = 1
    memory: Size | None = None
    timeout: Period = 300.0
    host: Annotated[TcpAddress, PlainValidator(values.parse_tcp_address)] | None = None
    resources: dict[Name, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}
    model: Model | None = None
    python: Annotated[Function, PlainValidator(_function)] | None = None
    inputs: dict[Name, Name] = {}

    @property
    def workers(self) -> int:
        return len(self.replicas) if isinstance(self.replicas, list) else self.replicas

    @property
    def is_cut(self) -> bool:
        """Whether it is a part of the top-level model."""
        return not (self.model or self.python)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.model and self.python:
            raise refuse("a stage is a `model` or a `python` function, not both", "python")
        if self.until and not self.is_cut:
            raise refuse("only cuts a top-level `model`; remove it", "until")
        spread = self.replicas if isinstance(self.replicas, list) else []
        if spread and "device" in self.model_fields_set and self.device[0] not in spread:
            raise refuse("`replicas` lists the devices already; remove this", "device")
        if self.python and any(device.kind != "cpu" for device in [*self.device, *spread]):
            raise refuse("a `python` stage runs on cpu; remove the other devices", "device")
        if self.python and self.precision != "fp32":
            raise refuse("a `python` stage chooses its own types; remove this", "precision")
        if not any(device.has(self.precision) for device in spread or self.device):
            needed = {"tf32": "a cuda device", "fp16": "a GPU", "bf16": "cpu"}[self.precision]
            raise refuse(f"{self.precision} needs {needed}; remove this", "precision")
        return self


class BatchingConfig(Section):
    max_size: Annotated[int, BeforeValidator(_not_bool), Field(ge=1, le=65_536)] = 16
    max_wait: Duration = 0.0
    tolerance: Annotated[float, BeforeValidator(_not_bool), Field(gt=0, le=1)] | None = None


class QueueConfig(Section):
    depth: Count = 4
    unread: Size = ByteSize(1 << 30)


class ShutdownConfig(Section):
    drain_timeout: Duration = 30.0
    idle_timeout: Period | None = None
    on_idle: Annotated[Literal["exit", "park"], BeforeValidator(lambda v: str(v).lower())] = "exit"


class TlsConfig(Section):
    cert: File
    key: File
    client_ca: File | None = None


class ServerConfig(Section):
    listen: Annotated[TcpAddress | UnixAddress, PlainValidator(values.parse_address)] = TcpAddress(
        "127.0.0.1", 50051
    )
    metrics: Annotated[TcpAddress, PlainValidator(values.parse_tcp_address)] = TcpAddress(
        "127.0.0.1", 9464
    )
    max_message: Annotated[Size, Field(le=2 << 30)] = ByteSize(256 << 20)
    max_buffered: Size = ByteSize(1 << 30)
    allow_stop: bool | None = None
    anonymous: bool = False
    token_file: File | None = None
    tls: TlsConfig | None = None


class WorkersConfig(Section):
    token_file: File
    ca: File | None = None


class ClusterConfig(Section):
    ray: Annotated[str, PlainValidator(values.parse_ray_address)]


class Config(Section):
    name: Name | None = None
    model: Model | None = None
    shapes: dict[Name, Sizes] = {}
    sample: Annotated[Path | dict[str, Any], PlainValidator(parse_sample)] | None = None
    devices: Annotated[
        list[Choices], BeforeValidator(listed), Field(min_length=1, max_length=MAX_STAGES)
    ] = []
    stages: Annotated[list[StageConfig], Field(min_length=1, max_length=MAX_STAGES)] = []
    outputs: dict[Name, Name] = {}
    ops: Annotated[list[File], BeforeValidator(listed)] = []
    weights: File | None = None
    workers: WorkersConfig | None = None
    cluster: ClusterConfig | None = None
    queue: QueueConfig = Field(default_factory=QueueConfig)
    batching: BatchingConfig | None = None
    load_timeout: Period = 600.0
    crash_dir: File | None = None
    shutdown: ShutdownConfig = Field(default_factory=ShutdownConfig)
    server: ServerConfig = Field(default_factory=ServerConfig)

    _given: dict[str, Any] = PrivateAttr({})
    _file: Path | None = PrivateAttr(None)
    _bundle: Path | None = PrivateAttr(None)

    @property
    def given(self) -> dict[str, Any]:
        """The keys as they were written."""
        return self._given

    @property
    def file(self) -> Path | None:
        """The YAML file, if the keys came from one."""
        return self._file

    @property
    def bundle(self) -> Path | None:
        """If there is one, it has the stages' files, and those that the keys name are not read."""
        return self._bundle

    @property
    def scripts(self) -> list[Path]:
        """The Python files of its operators and stages."""
        return [*self.ops, *(stage.python.path for stage in self.stages if stage.python)]

    @property
    def secrets(self) -> list[Path]:
        server, workers = self.server, self.workers
        files = server.token_file, server.tls and server.tls.key, workers and workers.token_file
        return [file for file in files if isinstance(file, Path)]

    @property
    def line(self) -> list[StageConfig]:
        """The stages, whichever way they were given, each with its name."""
        short = [StageConfig.model_construct(device=choices) for choices in self.devices]
        return [
            stage.model_copy(update={"name": stage.name or f"stage{i}"})
            for i, stage in enumerate(self.stages or short or [StageConfig()])
        ]

    @property
    def groups(self) -> list[list[StageConfig]]:
        """The stages by what they run: those of the cut model together, and each other alone."""
        runs = groupby(self.line, key=lambda stage: stage.is_cut or stage.name)
        return [list(stages) for _, stages in runs]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.devices and self.stages:
            raise refuse("give either `devices` or `stages`, not both", "devices")
        line = self.line
        cut = [i for i, stage in enumerate(line) if stage.is_cut]
        if not self.model and len(cut) == len(line):
            raise refuse("give a `model` to cut, or `stages` that each have a `model` or `python`")
        if self.model and not cut:
            raise refuse("no stage runs this; add one that has no `model` or `python`", "model")
        if any(stage.python for stage in line) and not self.sample:
            raise refuse("a `python` stage needs a `sample`, to find out what it returns")
        if sum(stage.workers for stage in line) > MAX_WORKERS:
            raise refuse(f"over {MAX_WORKERS} workers in all; use fewer `replicas`", "stages")
        for i, stage in enumerate(line):
            if stage.name in (earlier.name for earlier in line[:i]):
                raise refuse(
                    f"two stages are named {stage.name!r}; rename one", "stages", i, "name"
                )
            if problem := self._misplaced(stage, i, cut) or self._out_of_reach(stage):
                raise refuse(problem, "stages", i)
        return self

    def _out_of_reach(self, stage: StageConfig) -> str | None:
        if stage.host and not self.workers:
            return "a `host` needs its token; add `workers: {token_file: FILE}`"
        if stage.host or not self.cluster:
            return "`resources` is for the stages of a `cluster`" if stage.resources else None
        cuda = (each for each in stage.device if each.kind == "cuda")
        if stage.cores or isinstance(stage.replicas, list) or any(each.index for each in cuda):
            return "Ray picks the cores and GPUs; give `threads`, `cuda` and a count of `replicas`"
        return None

    def _misplaced(self, stage: StageConfig, i: int, cut: list[int]) -> str | None:
        if not self.model:
            return "needs a `model` or `python`, as the others have" if stage.is_cut else None
        if stage.model:
            return "`model` is only for separate models; remove it, or the top `model`"
        if stage.python and cut[0] < i < cut[-1]:
            return "a `python` stage can stand before or after the cut `model`, not within it"
        if stage.inputs and cut[0] < i <= cut[-1]:
            return "put `inputs` for the cut `model` on its first stage"
        return None


_HOMES: dict[str, type[Section]] = {
    "at the top level": Config,
    "in an entry of `stages`": StageConfig,
    "under `queue`": QueueConfig,
    "under `batching`": BatchingConfig,
    "under `shutdown`": ShutdownConfig,
    "under `server`": ServerConfig,
    "under `server.tls`": TlsConfig,
    "under `workers`": WorkersConfig,
    "under `cluster`": ClusterConfig,
}


def stages_of(given: Mapping[str, Any]) -> list[Any]:
    """The entries of `stages` in keys that are yet to be checked, or what stands for them."""
    short = [{"device": device} for device in listed(given.get("devices") or [])]
    return list(listed(given.get("stages") or short or [{}]))
