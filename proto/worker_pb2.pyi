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

class JoinRequest(_message.Message):
    __slots__ = ("protocol", "share")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    share: bytes
    def __init__(self, protocol: _Optional[int] = ..., share: _Optional[bytes] = ...) -> None: ...

class ToStage(_message.Message):
    __slots__ = ("load", "chunk")
    class Load(_message.Message):
        __slots__ = ("key", "stage", "number", "replica", "birth")
        KEY_FIELD_NUMBER: _ClassVar[int]
        STAGE_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        REPLICA_FIELD_NUMBER: _ClassVar[int]
        BIRTH_FIELD_NUMBER: _ClassVar[int]
        key: bytes
        stage: bytes
        number: int
        replica: int
        birth: int
        def __init__(self, key: _Optional[bytes] = ..., stage: _Optional[bytes] = ..., number: _Optional[int] = ..., replica: _Optional[int] = ..., birth: _Optional[int] = ...) -> None: ...
    class Chunk(_message.Message):
        __slots__ = ("file", "data")
        FILE_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        file: str
        data: bytes
        def __init__(self, file: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...
    LOAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    load: ToStage.Load
    chunk: ToStage.Chunk
    def __init__(self, load: _Optional[_Union[ToStage.Load, _Mapping]] = ..., chunk: _Optional[_Union[ToStage.Chunk, _Mapping]] = ...) -> None: ...

class ConnectRequest(_message.Message):
    __slots__ = ("key", "machine", "address", "peer_key", "ca", "name")
    KEY_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PEER_KEY_FIELD_NUMBER: _ClassVar[int]
    CA_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    machine: int
    address: str
    peer_key: bytes
    ca: bytes
    name: str
    def __init__(self, key: _Optional[bytes] = ..., machine: _Optional[int] = ..., address: _Optional[str] = ..., peer_key: _Optional[bytes] = ..., ca: _Optional[bytes] = ..., name: _Optional[str] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("key", "missing", "report", "broken")
    KEY_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    BROKEN_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    missing: _containers.RepeatedScalarFieldContainer[str]
    report: bytes
    broken: str
    def __init__(self, key: _Optional[bytes] = ..., missing: _Optional[_Iterable[str]] = ..., report: _Optional[bytes] = ..., broken: _Optional[str] = ...) -> None: ...
