"""The keys of `pipeline.yaml`, and the rules that need no model to check."""

import os
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from importlib.util import find_spec
from itertools import groupby, product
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
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from stageline.common.errors import suggest
from stageline.pipeline.config import values
from stageline.pipeline.config.values import TcpAddress, UnixAddress
from stageline.pipeline.core.backends import BACKENDS, Precision
from stageline.pipeline.core.hub import is_url
from stageline.pipeline.core.plan import CPU, Device
from stageline.pipeline.core.state import Decoder

MAX_STAGES = 64
MAX_WORKERS = 128
EXTENSIONS = "onnxruntime-extensions", "onnxruntime_extensions"  # under `ops`, these are no paths
_CONTEXT = 4096
_NOT_WITH_GENERATE = {
    "state": "finds and keeps the model's cache itself",
    "batching": "joins its sequences itself",
    "outputs": "returns only tokens",
    "shapes": "makes the model's inputs itself",
    "sample": "makes the model's inputs itself",
}
_NOT_IN_A_DECODER = "python", "model", "inputs", "batching"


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
    """A function in a user's file."""

    path: Path
    name: str


def _function(value: object, info: ValidationInfo) -> Function:
    file, _, name = str(value).rpartition(":")
    if not file.endswith(".py") or not name.strip().isidentifier():
        raise ValueError(f"{value!r} is not FILE.py:NAME, such as steps.py:tokenize")
    return Function(_path(file, info), name.strip())


def named(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


def _option(value: object) -> object:
    """Providers agree on 0 and 1, but not on how to spell a bool."""
    return {"true": "1", "false": "0"}.get(str(value).lower(), value)


def _operators(value: object, info: ValidationInfo) -> Path:
    if value not in EXTENSIONS:
        return _path(value, info)
    package = find_spec("onnxruntime_extensions")
    if not (package and package.origin):
        raise ValueError("this is absent; install it with `pip install onnxruntime-extensions`")
    return next(Path(package.origin).parent.glob("_extensions_pydll*.so"))


def _stage_name(name: str) -> str:
    if "." in name:
        raise ValueError(f"{name!r} has a dot, which is kept for `stage.output`; leave it out")
    return name


def _match(pattern: str, name: str) -> re.Match[str] | None:
    return re.fullmatch("(.*)".join(map(re.escape, pattern.split("*"))), name)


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
    """Keys that belong together. The string under each is its description in the JSON Schema."""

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
        return without_empty(given)


class BatchingConfig(Section):
    """The rules for joining requests into batches."""

    max_size: Annotated[int, BeforeValidator(_not_bool), Field(ge=1, le=65_536)] = 16
    """Rows in one batch."""
    max_wait: Duration = 0.0
    """How long a request may wait for others to join it."""
    tolerance: Annotated[float, BeforeValidator(_not_bool), Field(gt=0, le=1)] | None = None
    """Accept rows that change each other's results by this share of an output's size."""
    pad: dict[Name, Annotated[float, PlainValidator(values.parse_fill)]] = {}
    """Inputs that may be padded at their ends, and with what. Unequal lengths then join."""


class ProviderConfig(Section):
    """An execution provider of ONNX Runtime."""

    name: Name
    """Such as QNNExecutionProvider, TensorrtExecutionProvider or CUDAExecutionProvider."""
    options: dict[Name, Annotated[str, BeforeValidator(_option)]] = {}
    """As that provider documents them."""


class StageConfig(Section):
    """One stage."""

    name: Annotated[Name, AfterValidator(_stage_name)] = ""
    """Shown in metrics and errors, and used in STAGE.OUTPUT. Default: stage0, stage1, ..."""
    device: Choices = Field(default=[CPU])
    """Where the stage runs. Of a list, the first that is present."""
    provider: Annotated[ProviderConfig, BeforeValidator(named)] | None = None
    """Run it through this execution provider of ONNX Runtime, in place of a `device`."""
    until: Annotated[list[Name], BeforeValidator(listed), Field(min_length=1)] = []
    """The tensors or nodes with which the stage ends. Left out: measured."""
    capture: bool = True
    """Capture the stage once for each shape, and replay it."""
    precision: Annotated[Precision, BeforeValidator(lambda v: str(v).lower())] = "fp32"
    """bf16 is for cpu, fp16 for GPUs and tf32 for cuda."""
    strict: bool = False
    """Refuse a node that the GPU or provider cannot run, instead of running it on the CPU."""
    cores: Annotated[tuple[int, ...], PlainValidator(values.parse_cores)] | None = None
    """Core numbers, such as 2-3. A lone number is that core, and not a count."""
    threads: Count | None = None
    """For each CPU worker. Default: its number of cores."""
    replicas: Annotated[int | list[Device], PlainValidator(values.parse_replicas)] = 1
    """A number of workers on the stage's device, or a list with a device for each."""
    memory: Size | None = None
    """What each replica may use. Measured cuts fit this first."""
    timeout: Period = 300.0
    """For one run. Past it, the worker counts as hung and is replaced."""
    host: Annotated[TcpAddress, PlainValidator(values.parse_tcp_address)] | None = None
    """HOST:PORT of the `stageline worker` that is to run the stage."""
    resources: dict[Name, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}
    """What each of the stage's Ray actors needs, beside its CPUs or GPU."""
    model: Model | None = None
    """An ONNX file of its own, or hf://OWNER/REPOSITORY[@REVISION]/FILE."""
    python: Annotated[Function, PlainValidator(_function)] | None = None
    """FILE.py:NAME of a function or class, which takes arrays by keyword and returns a dict."""
    params: dict[Name, Annotated[Any, PlainValidator(values.parse_plain)]] = {}
    """Keyword arguments for the `python` class when it is made, or for each call of a function."""
    inputs: dict[Name, Name] = {}
    """What feeds each input: STAGE.OUTPUT, or an input of the pipeline."""
    batching: BatchingConfig | None = None
    """Join the rows of the requests that wait for this stage. Off unless given."""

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
        if self.params and not self.python:
            raise refuse("only a `python` stage takes these; remove them", "params")
        if self.until and not self.is_cut:
            raise refuse("only cuts a top-level `model`; remove it", "until")
        spread = self.replicas if isinstance(self.replicas, list) else []
        if spread and "device" in self.model_fields_set and self.device[0] not in spread:
            raise refuse("`replicas` lists the devices already; remove this", "device")
        if self.python and any(device != CPU for device in [*self.device, *spread]):
            raise refuse("a `python` stage runs on cpu; remove the other devices", "device")
        if self.provider and (self.python or {*self.device, *spread} != {CPU}):
            problem = "runs a model, and finds its own device; remove `device` or `python`"
            raise refuse(problem, "provider")
        if self.python and self.precision != "fp32":
            raise refuse("a `python` stage chooses its own types; remove this", "precision")
        able = (self.precision in each.backend.precisions for each in spread or self.device)
        if not (self.provider or any(able)):
            kinds = (kind for kind, each in BACKENDS.items() if self.precision in each.precisions)
            raise refuse(f"{self.precision} needs {values.either(kinds)}; remove this", "precision")
        return self


class StateConfig(Section):
    """The tensors that are kept between the requests of a sequence."""

    tensors: Annotated[dict[Name, Name], Field(min_length=1)]
    """For each such input, the output that feeds it. `*` matches alike on both sides."""
    max_sequences: Count = 64
    """How many may be open at one time."""
    idle_timeout: Period = 600.0
    """A sequence expires after this long without a request."""

    def pattern_for(self, name: str) -> str:
        """The first key of `tensors` that matches an input, or "" if that is no state."""
        return next((pattern for pattern in self.tensors if _match(pattern, name)), "")

    def output_for(self, name: str) -> str:
        """What feeds an input, or "" if that is no state."""
        if not (found := _match(pattern := self.pattern_for(name), name)):
            return ""
        stars = iter(found.groups())
        return re.sub(r"\*", lambda _: next(stars), self.tensors[pattern])

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for pattern, output in self.tensors.items():
            if pattern.count("*") != output.count("*"):
                problem = f"{output!r} needs as many `*` as {pattern!r}, as in `past.*: present.*`"
                raise refuse(problem, "tensors", pattern)
        return self


class GenerateConfig(Section):
    """The settings of a language model."""

    tokenizer: Model | None = None
    """A tokenizer.json. Default: the one beside the model, or in the folder above."""
    max_context: Annotated[int, BeforeValidator(_not_bool), Field(ge=2, le=1 << 20)] | None = None
    """Tokens in a prompt and its answer together. Default: the model's, up to 4,096."""
    max_sequences: Count = 16
    """How many answers are written at one time. More wait."""

    def context(self, decoder: Decoder) -> int:
        return self.max_context or min(decoder.context or _CONTEXT, _CONTEXT)


class QueueConfig(Section):
    """The bounds on what waits."""

    depth: Count = 4
    """Requests or batches that may wait before each stage. Unset, very quick stages pool these."""
    unread: Size = ByteSize(1 << 30)
    """Results of `run` that nobody has fetched yet."""


class ShutdownConfig(Section):
    """The rules for stopping."""

    drain_timeout: Duration = 30.0
    """How long accepted requests get to finish."""
    idle_timeout: Period | None = None
    """Act after this long without a request. Off unless given."""
    on_idle: Annotated[Literal["exit", "park"], BeforeValidator(lambda v: str(v).lower())] = "exit"
    """Exit, or free the workers until the next request."""


class RebalanceConfig(Section):
    """The moving of measured cuts."""

    every: Period = 60.0
    """How often the stages' live times are compared with the plan's."""


class TlsConfig(Section):
    """The server's TLS files."""

    cert: File
    """The server's certificate, as PEM."""
    key: File
    """Its private key, as PEM."""
    client_ca: File | None = None
    """Clients need a certificate that this authority has signed."""


class ServerConfig(Section):
    """The settings of `stageline serve`."""

    listen: Annotated[TcpAddress | UnixAddress, PlainValidator(values.parse_address)] = TcpAddress(
        "127.0.0.1", 50051
    )
    """HOST:PORT or unix:PATH, for gRPC. Port 0 picks a free one."""
    metrics: Annotated[TcpAddress, PlainValidator(values.parse_tcp_address)] = TcpAddress(
        "127.0.0.1", 9464
    )
    """HOST:PORT, for Prometheus."""
    http: Annotated[TcpAddress, PlainValidator(values.parse_tcp_address)] | None = None
    """HOST:PORT, for JSON, KServe's REST and OpenAI's API. Off unless given."""
    max_message: Annotated[Size, Field(le=2 << 30)] = ByteSize(256 << 20)
    """The largest request."""
    max_buffered: Size = ByteSize(1 << 30)
    """What the server holds for its clients, of each kind."""
    allow_stop: bool | None = None
    """Let clients stop and reload. Default: only on loopback or a Unix socket."""
    anonymous: bool = False
    """Let anyone call. Needed beyond loopback without `token_file` or `tls.client_ca`."""
    token_file: File | None = None
    """Holds the token that calls have to give."""
    tls: TlsConfig | None = None
    """Speak only TLS."""


class WorkersConfig(Section):
    """The credentials for stages that have a `host`."""

    token_file: File
    """Holds the token that the workers ask for."""
    ca: File | None = None
    """Turns TLS on: the authority that signed the workers' certificates."""


class ClusterConfig(Section):
    """The Ray cluster to join."""

    ray: Annotated[str, PlainValidator(values.parse_ray_address)]
    """`auto`, or HOST:PORT of the cluster's head."""


class Config(Section):
    """A pipeline's whole configuration."""

    name: Name | None = None
    """Shown in metrics and errors, and what clients call it. Default: the model file's stem."""
    model: Model | None = None
    """An ONNX file, hf://OWNER/REPOSITORY[@REVISION]/FILE, or a bundle."""
    shapes: dict[Name, Sizes] = {}
    """Typical input shapes, to measure and warm up with. Others still run."""
    sample: Annotated[Path | dict[str, Any], PlainValidator(parse_sample)] | None = None
    """One real request: an .npz file, or values by input."""
    devices: Annotated[
        list[Choices], BeforeValidator(listed), Field(min_length=1, max_length=MAX_STAGES)
    ] = []
    """One stage on each, in this order. The cuts are measured."""
    stages: Annotated[list[StageConfig], Field(min_length=1, max_length=MAX_STAGES)] = []
    """The stages in order, in place of `devices`."""
    outputs: dict[Name, Name] = {}
    """The results by name, each as STAGE.OUTPUT. Default: the last stage's."""
    ops: Annotated[list[Annotated[Path, PlainValidator(_operators)]], BeforeValidator(listed)] = []
    """Python files or ONNX Runtime libraries that define operators, or onnxruntime-extensions."""
    weights: File | None = None
    """A safetensors file whose tensors replace the model's weights, by name."""
    workers: WorkersConfig | None = None
    """How to reach the stages that have a `host`."""
    cluster: ClusterConfig | None = None
    """Run the stages as Ray actors."""
    queue: QueueConfig = Field(default_factory=QueueConfig)
    """Bounds on what waits."""
    batching: BatchingConfig | None = None
    """Join requests along their first axis. Off unless given."""
    state: StateConfig | None = None
    """Keep tensors between the requests of a sequence."""
    generate: GenerateConfig | None = None
    """Run the model as a language model. `generate: {}` is enough."""
    rebalance: RebalanceConfig | None = None
    """Move measured cuts while serving. Off unless given."""
    load_timeout: Period = 600.0
    """For loading, for the warm-up, and for a stage to come back."""
    crash_dir: File | None = None
    """Gets the inputs of requests that kill a worker twice."""
    shutdown: ShutdownConfig = Field(default_factory=ShutdownConfig)
    """Draining, and what to do when idle."""
    server: ServerConfig = Field(default_factory=ServerConfig)
    """Settings of `stageline serve`."""

    _given: dict[str, Any] = PrivateAttr({})
    _file: Path | None = PrivateAttr(None)
    _bundle: Path | None = PrivateAttr(None)
    _origin: tuple[object, Path] = PrivateAttr(({}, Path()))  # before a bundle's keys were added

    @property
    def pipeline_name(self) -> str:
        first = self.model or next((each.model for each in self.line if each.model), "pipeline")
        return self.name or Path(first).stem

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

    @property
    def stage_batching(self) -> dict[str, BatchingConfig]:
        """By the stage's name. A sequence's state lies in the stages, so only those can join it."""
        shared = self.batching if self.state else None
        return {each.name: keys for each in self.line if (keys := each.batching or shared)}

    def keeps(self, name: str) -> bool:
        """Whether an input of the pipeline is state."""
        return bool(self.state and self.state.pattern_for(name))

    @field_validator("generate", mode="before")
    @classmethod
    def _bare_generate(cls, given: object) -> object:
        """Whoever writes the key with no value wants it on."""
        return {} if given is None else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.devices and self.stages:
            raise refuse("give either `devices` or `stages`, not both", "devices")
        self._check_sequences()
        line = self.line
        cut = [i for i, stage in enumerate(line) if stage.is_cut]
        if not self.model and len(cut) == len(line):
            raise refuse("give a `model` to cut, or `stages` that each have a `model` or `python`")
        if self.model and not cut:
            raise refuse("no stage runs this; add one that has no `model` or `python`", "model")
        if self.rebalance and all(line[i].until for i in cut[:-1]):
            raise refuse("only moves measured cuts, and there is none; remove this", "rebalance")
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

    def _check_sequences(self) -> None:
        if self.generate:
            for key, reason in _NOT_WITH_GENERATE.items():
                if getattr(self, key):
                    raise refuse(f"`generate` {reason}; remove this", key)
            for (i, stage), key in product(enumerate(self.stages), _NOT_IN_A_DECODER):
                if getattr(stage, key):
                    reason = _NOT_WITH_GENERATE.get(key, "runs the top-level `model` alone")
                    raise refuse(f"`generate` {reason}; remove this", "stages", i, key)
        if self.state and any(each.pad for each in self.stage_batching.values()):
            raise refuse("`batching.pad` would change the `state`; remove one of them", "state")

    def _out_of_reach(self, stage: StageConfig) -> str | None:
        if stage.host and not self.workers:
            return "a `host` needs its token; add `workers: {token_file: FILE}`"
        if stage.host or not self.cluster:
            return "`resources` is for the stages of a `cluster`" if stage.resources else None
        if stage.name in self.stage_batching:
            return "a stage on Ray cannot have `batching` of its own, nor any with `state`"
        names_gpu = any(each.index and each.backend.ray_gpus for each in stage.device)
        if stage.cores or isinstance(stage.replicas, list) or names_gpu:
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
    "under a stage's `provider`": ProviderConfig,
    "under `queue`": QueueConfig,
    "under `batching`": BatchingConfig,
    "under `state`": StateConfig,
    "under `generate`": GenerateConfig,
    "under `rebalance`": RebalanceConfig,
    "under `shutdown`": ShutdownConfig,
    "under `server`": ServerConfig,
    "under `server.tls`": TlsConfig,
    "under `workers`": WorkersConfig,
    "under `cluster`": ClusterConfig,
}

# An empty `stages` stays a mistake: one CPU stage is not what its writer meant.
_DEFAULTED = {
    key
    for section in _HOMES.values()
    for key, field in section.model_fields.items()
    if not field.is_required() and field.default is not None
} - {"stages"}


def without_empty(given: Mapping[str, Any]) -> dict[str, Any]:
    """A key with no value counts as left out. Where the default is None, it says the same."""
    return {k: v for k, v in given.items() if v is not None or k not in _DEFAULTED}


def stages_of(given: Mapping[str, Any]) -> list[Any]:
    """The entries of `stages` in keys that are yet to be checked, or what stands for them."""
    short = [{"device": device} for device in listed(given.get("devices") or [])]
    return list(listed(given.get("stages") or short or [{}]))
