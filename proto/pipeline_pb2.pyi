from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    FLOAT32: _ClassVar[DataType]
    UINT8: _ClassVar[DataType]
    INT8: _ClassVar[DataType]
    UINT16: _ClassVar[DataType]
    INT16: _ClassVar[DataType]
    INT32: _ClassVar[DataType]
    INT64: _ClassVar[DataType]
    STRING: _ClassVar[DataType]
    BOOL: _ClassVar[DataType]
    FLOAT16: _ClassVar[DataType]
    FLOAT64: _ClassVar[DataType]
    UINT32: _ClassVar[DataType]
    UINT64: _ClassVar[DataType]
    BYTES: _ClassVar[DataType]
DATA_TYPE_UNSPECIFIED: DataType
FLOAT32: DataType
UINT8: DataType
INT8: DataType
UINT16: DataType
INT16: DataType
INT32: DataType
INT64: DataType
STRING: DataType
BOOL: DataType
FLOAT16: DataType
FLOAT64: DataType
UINT32: DataType
UINT64: DataType
BYTES: DataType

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "data", "piecewise_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PIECEWISE_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    piecewise_bytes: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., piecewise_bytes: _Optional[int] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("id", "outputs", "piece")
    ID_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    id: int
    outputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    piece: bytes
    def __init__(self, id: _Optional[int] = ..., outputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., piece: _Optional[bytes] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("kind", "message", "id", "stage")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Error.Kind]
        INPUT: _ClassVar[Error.Kind]
        FULL: _ClassVar[Error.Kind]
        STAGE: _ClassVar[Error.Kind]
        STOPPED: _ClassVar[Error.Kind]
        NOTHING_PENDING: _ClassVar[Error.Kind]
        TIMEOUT: _ClassVar[Error.Kind]
        NO_SESSION: _ClassVar[Error.Kind]
        NOT_ALLOWED: _ClassVar[Error.Kind]
        NOT_AUTHENTICATED: _ClassVar[Error.Kind]
        SEQUENCE_EXPIRED: _ClassVar[Error.Kind]
        NO_PIPELINE: _ClassVar[Error.Kind]
        CONFIG: _ClassVar[Error.Kind]
    KIND_UNSPECIFIED: Error.Kind
    INPUT: Error.Kind
    FULL: Error.Kind
    STAGE: Error.Kind
    STOPPED: Error.Kind
    NOTHING_PENDING: Error.Kind
    TIMEOUT: Error.Kind
    NO_SESSION: Error.Kind
    NOT_ALLOWED: Error.Kind
    NOT_AUTHENTICATED: Error.Kind
    SEQUENCE_EXPIRED: Error.Kind
    NO_PIPELINE: Error.Kind
    CONFIG: Error.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    kind: Error.Kind
    message: str
    id: int
    stage: str
    def __init__(self, kind: _Optional[_Union[Error.Kind, str]] = ..., message: _Optional[str] = ..., id: _Optional[int] = ..., stage: _Optional[str] = ...) -> None: ...

class SetInputRequest(_message.Message):
    __slots__ = ("session", "inputs", "clear", "close")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    session: str
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    clear: bool
    close: bool
    def __init__(self, session: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., clear: bool = ..., close: bool = ...) -> None: ...

class SetInputResponse(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("session", "timeout_seconds", "tag")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    session: str
    timeout_seconds: float
    tag: int
    def __init__(self, session: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., tag: _Optional[int] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class GetOutputRequest(_message.Message):
    __slots__ = ("session", "timeout_seconds", "received", "lost_runs")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    LOST_RUNS_FIELD_NUMBER: _ClassVar[int]
    session: str
    timeout_seconds: float
    received: int
    lost_runs: _containers.RepeatedCompositeFieldContainer[Tags]
    def __init__(self, session: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., received: _Optional[int] = ..., lost_runs: _Optional[_Iterable[_Union[Tags, _Mapping]]] = ...) -> None: ...

class Tags(_message.Message):
    __slots__ = ("first", "last")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    first: int
    last: int
    def __init__(self, first: _Optional[int] = ..., last: _Optional[int] = ...) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ("session", "timeout_seconds")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    session: str
    timeout_seconds: float
    def __init__(self, session: _Optional[str] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class StopResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InferRequest(_message.Message):
    __slots__ = ("inputs", "timeout_seconds", "sequence", "follows", "outputs", "piece")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    timeout_seconds: float
    sequence: str
    follows: int
    outputs: _containers.RepeatedScalarFieldContainer[str]
    piece: bytes
    def __init__(self, inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., timeout_seconds: _Optional[float] = ..., sequence: _Optional[str] = ..., follows: _Optional[int] = ..., outputs: _Optional[_Iterable[str]] = ..., piece: _Optional[bytes] = ...) -> None: ...

class OpenSequenceRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OpenSequenceResponse(_message.Message):
    __slots__ = ("sequence",)
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    sequence: str
    def __init__(self, sequence: _Optional[str] = ...) -> None: ...

class CloseSequencesRequest(_message.Message):
    __slots__ = ("sequences",)
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, sequences: _Optional[_Iterable[str]] = ...) -> None: ...

class CloseSequencesResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ("text", "ids", "messages", "max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "ignore_eos", "timeout_seconds")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    text: str
    ids: _containers.RepeatedScalarFieldContainer[int]
    messages: _containers.RepeatedCompositeFieldContainer[ChatMessage]
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    ignore_eos: bool
    timeout_seconds: float
    def __init__(self, text: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ..., messages: _Optional[_Iterable[_Union[ChatMessage, _Mapping]]] = ..., max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., ignore_eos: bool = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class ChatMessage(_message.Message):
    __slots__ = ("role", "content")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    def __init__(self, tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "text", "finish_reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    id: int
    text: str
    finish_reason: str
    def __init__(self, id: _Optional[int] = ..., text: _Optional[str] = ..., finish_reason: _Optional[str] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("inputs", "shared", "takes_pieces", "outputs", "piece")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    TAKES_PIECES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    shared: _containers.RepeatedCompositeFieldContainer[Inputs]
    takes_pieces: bool
    outputs: _containers.RepeatedScalarFieldContainer[str]
    piece: bytes
    def __init__(self, inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., shared: _Optional[_Iterable[_Union[Inputs, _Mapping]]] = ..., takes_pieces: bool = ..., outputs: _Optional[_Iterable[str]] = ..., piece: _Optional[bytes] = ...) -> None: ...

class Inputs(_message.Message):
    __slots__ = ("inputs",)
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    def __init__(self, inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ...) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ("result", "error", "shared", "piece")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    result: Result
    error: Error
    shared: _containers.RepeatedCompositeFieldContainer[StreamResponse]
    piece: bytes
    def __init__(self, result: _Optional[_Union[Result, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., shared: _Optional[_Iterable[_Union[StreamResponse, _Mapping]]] = ..., piece: _Optional[bytes] = ...) -> None: ...

class LatestRequest(_message.Message):
    __slots__ = ("inputs", "outputs", "index")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    index: int
    def __init__(self, inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., outputs: _Optional[_Iterable[str]] = ..., index: _Optional[int] = ...) -> None: ...

class LatestResponse(_message.Message):
    __slots__ = ("result", "error", "index")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    result: Result
    error: Error
    index: int
    def __init__(self, result: _Optional[_Union[Result, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., index: _Optional[int] = ...) -> None: ...

class ReloadRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReloadResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("metrics",)
    METRICS_FIELD_NUMBER: _ClassVar[int]
    metrics: bool
    def __init__(self, metrics: bool = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("name", "inputs", "outputs", "stages", "metrics", "max_message", "max_shared", "state", "generate", "takes_pieces", "refusal")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    MAX_SHARED_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    GENERATE_FIELD_NUMBER: _ClassVar[int]
    TAKES_PIECES_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    inputs: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    outputs: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    stages: _containers.RepeatedCompositeFieldContainer[Stage]
    metrics: str
    max_message: int
    max_shared: int
    state: StateLimits
    generate: LanguageModel
    takes_pieces: bool
    refusal: str
    def __init__(self, name: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., stages: _Optional[_Iterable[_Union[Stage, _Mapping]]] = ..., metrics: _Optional[str] = ..., max_message: _Optional[int] = ..., max_shared: _Optional[int] = ..., state: _Optional[_Union[StateLimits, _Mapping]] = ..., generate: _Optional[_Union[LanguageModel, _Mapping]] = ..., takes_pieces: bool = ..., refusal: _Optional[str] = ...) -> None: ...

class StateLimits(_message.Message):
    __slots__ = ("max_sequences", "idle_timeout")
    MAX_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    IDLE_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    max_sequences: int
    idle_timeout: float
    def __init__(self, max_sequences: _Optional[int] = ..., idle_timeout: _Optional[float] = ...) -> None: ...

class LanguageModel(_message.Message):
    __slots__ = ("max_context", "max_sequences", "vocabulary", "chat")
    MAX_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    max_context: int
    max_sequences: int
    vocabulary: int
    chat: bool
    def __init__(self, max_context: _Optional[int] = ..., max_sequences: _Optional[int] = ..., vocabulary: _Optional[int] = ..., chat: bool = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "dtype", "shape", "any_rank", "optional")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ANY_RANK_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: DataType
    shape: _containers.RepeatedCompositeFieldContainer[Dimension]
    any_rank: bool
    optional: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[_Union[Dimension, _Mapping]]] = ..., any_rank: bool = ..., optional: bool = ...) -> None: ...

class Dimension(_message.Message):
    __slots__ = ("size", "name")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    size: int
    name: str
    def __init__(self, size: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class Stage(_message.Message):
    __slots__ = ("name", "device", "device_name", "pids", "nodes", "cpu_nodes", "replay", "inputs")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    PIDS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    CPU_NODES_FIELD_NUMBER: _ClassVar[int]
    REPLAY_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    device: str
    device_name: str
    pids: _containers.RepeatedScalarFieldContainer[int]
    nodes: int
    cpu_nodes: int
    replay: str
    inputs: _containers.ScalarMap[str, str]
    def __init__(self, name: _Optional[str] = ..., device: _Optional[str] = ..., device_name: _Optional[str] = ..., pids: _Optional[_Iterable[int]] = ..., nodes: _Optional[int] = ..., cpu_nodes: _Optional[int] = ..., replay: _Optional[str] = ..., inputs: _Optional[_Mapping[str, str]] = ...) -> None: ...
