from stageline.proto import pipeline_pb2 as _pipeline_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SurveyRequest(_message.Message):
    __slots__ = ("kind",)
    KIND_FIELD_NUMBER: _ClassVar[int]
    kind: str
    def __init__(self, kind: _Optional[str] = ...) -> None: ...

class SurveyResponse(_message.Message):
    __slots__ = ("protocol", "devices", "reason", "cores", "quota")
    class Device(_message.Message):
        __slots__ = ("name", "replay", "memory", "driver")
        NAME_FIELD_NUMBER: _ClassVar[int]
        REPLAY_FIELD_NUMBER: _ClassVar[int]
        MEMORY_FIELD_NUMBER: _ClassVar[int]
        DRIVER_FIELD_NUMBER: _ClassVar[int]
        name: str
        replay: str
        memory: int
        driver: str
        def __init__(self, name: _Optional[str] = ..., replay: _Optional[str] = ..., memory: _Optional[int] = ..., driver: _Optional[str] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    devices: _containers.RepeatedCompositeFieldContainer[SurveyResponse.Device]
    reason: str
    cores: _containers.RepeatedScalarFieldContainer[int]
    quota: float
    def __init__(self, protocol: _Optional[int] = ..., devices: _Optional[_Iterable[_Union[SurveyResponse.Device, _Mapping]]] = ..., reason: _Optional[str] = ..., cores: _Optional[_Iterable[int]] = ..., quota: _Optional[float] = ...) -> None: ...

class ToStage(_message.Message):
    __slots__ = ("load", "chunk", "job")
    class Chunk(_message.Message):
        __slots__ = ("file", "data")
        FILE_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        file: str
        data: bytes
        def __init__(self, file: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...
    class Job(_message.Message):
        __slots__ = ("task", "inputs")
        TASK_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        task: int
        inputs: _containers.RepeatedCompositeFieldContainer[_pipeline_pb2.Tensor]
        def __init__(self, task: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[_pipeline_pb2.Tensor, _Mapping]]] = ...) -> None: ...
    LOAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    load: bytes
    chunk: ToStage.Chunk
    job: ToStage.Job
    def __init__(self, load: _Optional[bytes] = ..., chunk: _Optional[_Union[ToStage.Chunk, _Mapping]] = ..., job: _Optional[_Union[ToStage.Job, _Mapping]] = ...) -> None: ...

class FromStage(_message.Message):
    __slots__ = ("missing", "report", "outputs", "broken")
    MISSING_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    BROKEN_FIELD_NUMBER: _ClassVar[int]
    missing: _containers.RepeatedScalarFieldContainer[str]
    report: bytes
    outputs: _containers.RepeatedCompositeFieldContainer[_pipeline_pb2.Tensor]
    broken: str
    def __init__(self, missing: _Optional[_Iterable[str]] = ..., report: _Optional[bytes] = ..., outputs: _Optional[_Iterable[_Union[_pipeline_pb2.Tensor, _Mapping]]] = ..., broken: _Optional[str] = ...) -> None: ...
