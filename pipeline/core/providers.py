"""ONNX Runtime's execution providers: where to find one, and what it needs to be told."""

import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from stageline.common.errors import ConfigError, extra, suggest
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.core.ort import onnxruntime
from stageline.pipeline.core.plan import Provider

CPU_PROVIDER = "CPUExecutionProvider"


@dataclass(frozen=True)
class Traits:
    """What is known of a provider. Any other is used with the user's options alone."""

    install: str = ""
    fixed_shapes: bool = False  # it takes no node with a size that varies
    narrow: bool = False  # it takes int64, but computes in 32 bits and rounds quotients down
    options: Mapping[str, str] = field(default_factory=dict)
    switches: Mapping[Precision, str] = field(default_factory=dict)  # the option that allows each


_GPU_BUILD = "onnxruntime-gpu in place of onnxruntime"
_KNOWN = {
    "CUDAExecutionProvider": Traits(_GPU_BUILD, switches={"tf32": "use_tf32"}),
    "TensorrtExecutionProvider": Traits(f"TensorRT, and {_GPU_BUILD}"),
    "NvTensorRTRTXExecutionProvider": Traits("onnxruntime-ep-nv-tensorrt-rtx"),
    "QNNExecutionProvider": Traits(
        extra("qnn"), fixed_shapes=True, narrow=True, options={"backend_type": "htp"}
    ),
    "WebGpuExecutionProvider": Traits("onnxruntime-ep-webgpu"),
}


def traits_of(provider: Provider) -> Traits:
    return _KNOWN.get(provider.name, Traits())


def options_of(provider: Provider, precision: Precision) -> dict[str, str]:
    """The user's options win. QNN takes a back end by its type or by its path, but not both."""
    traits, given = traits_of(provider), dict(provider.options)
    usual = {} if "backend_path" in given else traits.options
    switches = {name: str(int(own == precision)) for own, name in traits.switches.items()}
    return {**usual, **switches, **given}


def find_plug_in(provider: Provider) -> str:
    """The module that has it, or "" if it is built in. It imports none. Raises ConfigError."""
    built_in = set(onnxruntime.get_available_providers()) - {"AzureExecutionProvider"}
    if provider.name in built_in:
        return ""
    for module in pkgutil.iter_modules():
        found = re.fullmatch(r"onnxruntime_(?:ep_)?(\w+?)\d*", module.name)
        if found and f"{found[1].replace('_', '')}executionprovider" == provider.name.lower():
            return module.name
    if install := traits_of(provider).install:
        raise ConfigError(f"{provider.name} is absent; install {install}")
    raise ConfigError(
        f"{provider.name} is absent; install its plug-in, or a build of ONNX Runtime that has it; "
        f"or {suggest(provider.name, sorted({*built_in, *_KNOWN}))}"
    )
