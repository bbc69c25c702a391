"""A model's inputs that have defaults. They are weights, unless requests are to set them."""

import io
from collections.abc import Container

import numpy as np

from stageline.common.errors import ConfigError
from stageline.pipeline.graph.ir import ir

MAX_BYTES = 1 << 20  # a default travels with each request that does not replace it


def take_defaults(model: ir.Model, names: Container[str]) -> dict[str, bytes]:
    """Make plain inputs of those that have these names. Returns their defaults, as .npy files."""
    defaults = {}
    for value in model.graph.inputs:
        if value.name and value.name in names and (tensor := value.const_value):
            if tensor.nbytes > MAX_BYTES or tensor.dtype == ir.DataType.STRING:
                raise ConfigError(
                    f"a request can replace a default of up to {MAX_BYTES >> 20} MiB of numbers, "
                    f"which {value.name!r} is not; set it with `weights`, and not in the `sample`"
                )
            np.save(file := io.BytesIO(), tensor.numpy())
            defaults[value.name] = file.getvalue()
            del model.graph.initializers[value.name]
            value.const_value = None
    return defaults
