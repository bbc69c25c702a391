"""The keys of `pipeline.yaml`, and the rules that need no model to check."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from stageline.pipeline import values
from stageline.pipeline.hub import HUB_SCHEME
from stageline.pipeline.plan import Device
from stageline.pipeline.values import TcpAddress, UnixAddress
from stageline.proto.errors import suggest

MAX_STAGES = 64


def refuse(problem: str, *place: str | int) -> PydanticCustomError:
    """An error about the key at `place`, counted from the section that raises it."""
    return PydanticCustomError("key", "{problem}", {"problem": problem, "place": place})


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {value}")
    return value


def _path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path) or not value:
        raise ValueError(f"expected the path of a file, not {value!r}")
    assert info.context, "paths are relative to the folder in the context"
    return Path(info.context["folder"], Path(value).expanduser())


def _model(value: object, info: ValidationInfo) -> str:
    return str(value if str(value).startswith(HUB_SCHEME) else _path(value, info))


def _sample(value: object, info: ValidationInfo) -> Path | dict[str, Any]:
    return value if isinstance(value, dict) else _path(value, info)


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
Model = Annotated[str, PlainValidator(_model)]
Choices = Annotated[
    list[Annotated[Device, PlainValidator(values.parse_device)]],
    BeforeValidator(_listed),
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
    until: Annotated[list[Name], BeforeValidator(_listed), Field(min_length=1)] = []
    capture: bool = True
    precision: Annotated[Literal["fp32"], BeforeValidator(lambda v: str(v).lower())] = "fp32"
    cores: Annotated[tuple[int, ...], PlainValidator(values.parse_cores)] | None = None
    threads: Count | None = None
    model: Model | None = None
    inputs: dict[Name, Name] = {}


class QueueConfig(Section):
    depth: Count = 4
    unread: Size = ByteSize(1 << 30)


class ShutdownConfig(Section):
    drain_timeout: Duration = 30.0
    idle_timeout: Period | None = None
    on_idle: Annotated[Literal["exit", "park"], BeforeValidator(lambda v: str(v).lower())] = "exit"


class ServerConfig(Section):
    listen: Annotated[TcpAddress | UnixAddress, PlainValidator(values.parse_address)] = TcpAddress(
        "127.0.0.1", 50051
    )
    metrics: Annotated[TcpAddress, PlainValidator(values.parse_tcp_address)] = TcpAddress(
        "127.0.0.1", 9464
    )
    max_message: Annotated[Size, Field(le=2 << 30)] = ByteSize(256 << 20)
    allow_stop: bool | None = None


class Config(Section):
    name: Name | None = None
    model: Model | None = None
    shapes: dict[Name, Sizes] = {}
    sample: Annotated[Path | dict[str, Any], PlainValidator(_sample)] | None = None
    devices: Annotated[
        list[Choices], BeforeValidator(_listed), Field(min_length=1, max_length=MAX_STAGES)
    ] = []
    stages: Annotated[list[StageConfig], Field(min_length=1, max_length=MAX_STAGES)] = []
    outputs: dict[Name, Name] = {}
    queue: QueueConfig = Field(default_factory=QueueConfig)
    load_timeout: Period = 600.0
    shutdown: ShutdownConfig = Field(default_factory=ShutdownConfig)
    server: ServerConfig = Field(default_factory=ServerConfig)

    @property
    def line(self) -> list[StageConfig]:
        """The stages, whichever way they were given, each with its name."""
        short = [StageConfig.model_construct(device=choices) for choices in self.devices]
        return [
            stage.model_copy(update={"name": stage.name or f"stage{i}"})
            for i, stage in enumerate(self.stages or short or [StageConfig()])
        ]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.devices and self.stages:
            raise refuse("give either `devices` or `stages`, not both", "devices")
        if not self.model and not any(stage.model for stage in self.stages):
            raise refuse("give a `model` to cut, or `stages` that each have a `model`")
        if self.model and self.outputs:
            raise refuse("only for separate models; a cut `model` keeps its outputs", "outputs")
        names = [stage.name for stage in self.line]
        for i, stage in enumerate(self.stages):
            if names[i] in names[:i]:
                raise refuse(f"two stages are named {names[i]!r}; rename one", "stages", i, "name")
            if self.model and (stage.model or stage.inputs):
                key = "model" if stage.model else "inputs"
                raise refuse("only for separate models; remove the top `model`", "stages", i, key)
            if not self.model and not stage.model:
                raise refuse("needs a `model`, as the other stages have", "stages", i)
            if not self.model and stage.until:
                raise refuse("only cuts a top-level `model`; remove it", "stages", i, "until")
        return self


_HOMES: dict[str, type[Section]] = {
    "at the top level": Config,
    "in an entry of `stages`": StageConfig,
    "under `queue`": QueueConfig,
    "under `shutdown`": ShutdownConfig,
    "under `server`": ServerConfig,
}
