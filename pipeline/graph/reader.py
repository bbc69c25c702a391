"""Reads an ONNX file, or says what the file is instead."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from stageline.common.errors import ConfigError
from stageline.pipeline.graph.defaults import take_defaults
from stageline.pipeline.graph.external import locate
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.split import save
from stageline.pipeline.graph.tensors import check_size, to_dense
from stageline.pipeline.graph.weights import SMALL_BYTES, load_lean
from stageline.pipeline.graph.zipmap import has_map, unzip


def read_model(path: Path, fetch_beside: Callable[[str], object] = str) -> ir.Model:
    """The model, with its weights left on disk. `fetch_beside` gets each data file's name first."""
    proto = _parse(path)
    try:
        return _convert(proto, path, fetch_beside)
    except ConfigError:
        raise
    except (ir.serde.SerdeError, TypeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        problem = str(cause).splitlines()[0]
        raise ConfigError(f"{path} is not a valid model: {problem}; export it again") from error


def data_files(path: Path) -> list[str]:
    """The other files that its tensors lie in, but for names that no file can have."""
    return _locations(_parse(path), path)


def runnable(path: Path, folder: Path, settable: Collection[str] = ()) -> Path:
    """A file in which ONNX Runtime finds the model as we read it: `path`, or a copy in `folder`.

    It takes a copy to drop a ZipMap or the defaults of `settable` inputs, and for links to data,
    which some of its versions refuse.
    """
    proto = load_lean(path)
    linked = any((path.parent / file).is_symlink() for file in _locations(proto, path))
    if not (linked or settable or unzip(proto.graph)):
        return path
    take_defaults(model := read_model(path), settable)
    save(model, copy := Path(tempfile.mkdtemp(dir=folder), path.name))
    return copy


def _parse(path: Path) -> onnx.ModelProto:
    try:
        proto = load_lean(path)
    except OSError as error:
        raise ConfigError(f"cannot read the model {path}: {error.strerror}") from error
    except (DecodeError, ValueError) as error:
        raise _not_a_model(path) from error
    if not proto.graph.output or not proto.opset_import:
        raise _not_a_model(path)
    return proto


def _locations(proto: onnx.ModelProto, path: Path) -> list[str]:
    tensors = (t for t in _messages(proto)[onnx.TensorProto] if t.data_location == t.EXTERNAL)
    files = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return sorted(
        name for name in files - {path.name} if isinstance(name, str) and "\0" not in name
    )


def _not_a_model(path: Path) -> ConfigError:
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        return ConfigError(f"{path} is empty; export or download the model again")
    if start.startswith(b"version https://git-lfs"):
        return ConfigError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if start[4:8] == b"ORTM":
        return ConfigError(
            f"{path} is in ONNX Runtime's own format, which Stageline cannot read; "
            "give the .onnx file that it was converted from"
        )
    if start.startswith(b"\x08"):  # the tag of ir_version, with which a model begins
        return ConfigError(f"{path} is truncated or damaged; export or download it again")
    return ConfigError(f"{path} is not an ONNX model; export the model to ONNX first")


def _convert(proto: onnx.ModelProto, path: Path, fetch_beside: Callable[[str], object]) -> ir.Model:
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    unzip(proto.graph)
    messages = _messages(proto)
    on_disk = _load_tensors(proto, messages[onnx.TensorProto], path, fetch_beside)

    # onnx-ir has no sparse tensors, and ONNX Runtime makes them dense too.
    for graph in messages[onnx.GraphProto]:
        graph.initializer.extend(map(to_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for attribute in messages[onnx.AttributeProto]:
        if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
            dense = to_dense(attribute.sparse_tensor)
            attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
    # It has no maps either. Without their types, planning refuses them by name.
    for value in messages[onnx.ValueInfoProto]:
        if has_map(value.type):
            value.ClearField("type")

    model = ir.from_proto(proto)
    for name, weight in model.graph.initializers.items():
        if isinstance(weight.const_value, ir.ExternalTensor):
            weight.const_value = on_disk[name]
    return model


def _load_tensors(
    model: onnx.ModelProto,
    tensors: list[onnx.TensorProto],
    path: Path,
    fetch_beside: Callable[[str], object],
) -> dict[str, ir.ExternalTensor]:
    """Check each tensor. The large weights are returned, and all else is copied into the model.

    Type inference gets the model without those weights, and has to see everything else.
    """
    external = []
    for tensor in tensors:
        if tensor.data_location == tensor.EXTERNAL:
            external.append(tensor)
        else:
            check_size(tensor)
    weights = {id(tensor): tensor for tensor in model.graph.initializer}
    on_disk = {}
    for tensor, data in locate(path, external, fetch_beside):
        if id(tensor) in weights and data.nbytes > SMALL_BYTES:
            on_disk[tensor.name] = data
        else:
            tensor.raw_data = data.tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return on_disk


def _messages(model: onnx.ModelProto) -> dict[type[Message], list[Any]]:
    """All of them by type, wherever ONNX allows one, so that no tensor escapes the checks."""
    found = defaultdict(list)
    pending: list[Message] = [model]
    for message in pending:
        found[type(message)].append(message)
        if not isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
            for field, value in message.ListFields():
                if field.message_type:
                    pending += [value] if isinstance(value, Message) else value
    return found
