"""Reads an ONNX file, or says what the file is instead."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from stageline.proto.errors import ConfigError


def read_model(path: Path) -> ir.Model:
    """The model, with any external data left on disk."""
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ConfigError(f"cannot read the model {path}: {error.strerror}") from error
    except DecodeError as error:
        raise _not_a_model(path) from error
    if not proto.graph.output or not proto.opset_import:
        raise _not_a_model(path)
    try:
        model = ir.from_proto(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ConfigError(f"{path} is not a valid model: {str(cause).splitlines()[0]}") from error
    ir.external_data.set_base_dir(model.graph, path.parent)
    _check_external_data(model, path)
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


def _check_external_data(model: ir.Model, path: Path) -> None:
    for graph in model.graphs():
        for weight in graph.initializers.values():
            tensor = weight.const_value
            if not isinstance(tensor, ir.ExternalTensor):
                continue
            data = Path(tensor.path)
            if not data.is_file() or data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
                raise ConfigError(
                    f"{path} keeps its weights in {data}, which is missing or truncated; "
                    "copy that file too"
                )
