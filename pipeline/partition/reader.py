"""Reads an ONNX file, or says what the file is instead."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from stageline.pipeline.partition.weights import SMALL_BYTES, load_lean
from stageline.proto.errors import ConfigError

Locate = Callable[[ir.ExternalTensor], ir.ExternalTensor]


def read_model(path: Path, fetch_beside: Callable[[str], object] = str) -> ir.Model:
    """The model, with its weights left on disk. `fetch_beside` gets each data file's name first."""
    try:
        proto = load_lean(path)
    except OSError as error:
        raise ConfigError(f"cannot read the model {path}: {error.strerror}") from error
    except (DecodeError, ValueError) as error:
        raise _not_a_model(path) from error
    if not proto.graph.output or not proto.opset_import:
        raise _not_a_model(path)
    locate = _locator(path, fetch_beside)
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    try:
        _embed_data(proto, locate)
        _make_dense(proto.graph)
        model = ir.from_proto(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ConfigError(f"{path} is not a valid model: {str(cause).splitlines()[0]}") from error
    for weight in model.graph.initializers.values():
        if isinstance(weight.const_value, ir.ExternalTensor):
            weight.const_value = locate(weight.const_value)
    return model


def _not_a_model(path: Path) -> ConfigError:
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        return ConfigError(f"{path} is empty; export or download the model again")
    if start.startswith(b"version https://git-lfs"):
        return ConfigError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if start.startswith(b"\x08"):  # the tag of ir_version, with which a model begins
        return ConfigError(f"{path} is truncated or damaged; export or download it again")
    return ConfigError(f"{path} is not an ONNX model; export the model to ONNX first")


def _make_dense(graph: onnx.GraphProto) -> None:
    """ONNX Runtime does the same with sparse tensors, and onnx-ir has none."""
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    graph.ClearField("sparse_initializer")
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _make_dense(attribute.g)
        elif attribute.name == "sparse_value":
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(sparse.dims, values.dtype)
    flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
    dense.flat[flat] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _locator(path: Path, fetch_beside: Callable[[str], object]) -> Locate:
    """It points external tensors at their files, which have to be in the model's folder.

    In a cache such as Hugging Face's, the model and its data are links into one other folder,
    which counts as the model's too. onnx-ir's own check would refuse that, and hard links.
    """
    folders = path.parent.resolve(), path.resolve().parent

    @cache
    def find(location: str) -> Path:
        if location != path.name:
            fetch_beside(location)
        data = (path.parent / location).resolve()
        if not any(map(data.is_relative_to, folders)):
            raise ConfigError(f"{path} keeps weights in {data}, outside its folder; move them in")
        return data

    def locate(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        data, start = find(str(tensor.location)), tensor.offset or 0
        if not data.is_file() or data.stat().st_size < start + tensor.nbytes:
            raise ConfigError(
                f"{path} keeps its weights in {data}, which is missing or truncated; "
                "copy that file too"
            )
        name = tensor.name or ""
        return ir.ExternalTensor(
            data, start, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=name
        )

    return locate


def _embed_data(model: onnx.ModelProto, locate: Locate) -> None:
    """Type inference gets the model without its large weights, and all else has to be in that."""
    weights = {id(tensor): tensor for tensor in model.graph.initializer}
    for tensor in _tensors(model):
        if tensor.data_location == tensor.EXTERNAL:
            external = ir.serde.deserialize_tensor(tensor)
            assert isinstance(external, ir.ExternalTensor)
            if id(tensor) not in weights or external.nbytes <= SMALL_BYTES:
                tensor.raw_data = locate(external).tobytes()
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every one, wherever ONNX allows it: none may name a file that we have not checked."""
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for each in [value] if isinstance(value, Message) else value:
                yield from [each] if isinstance(each, onnx.TensorProto) else _tensors(each)
