"""One typical request, to measure and warm up with."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from stageline.pipeline.arrayfile import read_arrays
from stageline.pipeline.plan import TensorSpec
from stageline.pipeline.signature import Signature
from stageline.proto.arrays import STRING, Array, Shape
from stageline.proto.errors import ConfigError, InputError

GUESSED_SIZE = 32  # for a varying dimension other than the first, which is taken for a batch of 1
ADVICE = "give typical sizes with `shapes`, or real inputs with `sample`"

_ELEMENTS: dict[str, type] = {"f": float, "i": int, "u": int, "b": bool, "O": str}


def make_sample(
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, Shape],
    given: Path | Mapping[str, Any] | None = None,
) -> dict[str, Array]:
    """The inputs that are `given`, and made-up ones for the rest, in the order of `specs`."""
    signature = Signature(specs)
    try:
        if isinstance(given, Path):
            arrays = read_arrays(given, [spec.name for spec in specs])
        else:
            arrays = {name: _typed(signature.spec(name), v) for name, v in (given or {}).items()}
        arrays = signature.check(arrays)
    except InputError as error:
        raise ConfigError(f"sample: {error}") from error

    known = {**shapes, **{name: array.shape for name, array in arrays.items()}}
    try:
        sizes = _named_sizes(signature, known)
    except InputError as error:
        raise ConfigError(f"shapes: {error}") from error
    random = np.random.default_rng(0)
    for spec in signature.missing(arrays):
        shape = known[spec.name] if spec.name in known else _guess_shape(spec, sizes)
        try:
            arrays[spec.name] = _make_up(spec, shape, random)
        except (MemoryError, ValueError) as error:
            raise ConfigError(f"shapes: {spec.name!r} is too large as {list(shape)}") from error
    return {spec.name: arrays[spec.name] for spec in specs}


def _typed(spec: TensorSpec, value: Any) -> Array:
    """Values written into the configuration, where a YAML file has left them as text."""
    if isinstance(value, np.ndarray):
        return value
    cells = np.array(value, object)
    element = TypeAdapter[Any](_ELEMENTS[spec.dtype.kind])
    try:
        typed = [element.validate_python(cell) for cell in cells.flat]
    except ValidationError as error:
        found = error.errors()[0]["input"]
        raise InputError(f"input {spec.name!r} must be {spec}, but holds {found!r}") from error
    return np.array(typed, None if typed else spec.dtype).reshape(cells.shape)


def _named_sizes(signature: Signature, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """What the known shapes say about dimensions that other inputs may share."""
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        spec = signature.spec(name)
        if not spec.fits(shape):
            raise InputError(f"input {name!r} must be {spec}, not {list(shape)}")
        pairs = zip(spec.shape or (), shape, strict=False)
        sizes |= {label: size for label, size in pairs if isinstance(label, str)}
    return sizes


def _guess_shape(spec: TensorSpec, sizes: dict[str, int]) -> Shape:
    shape = []
    for axis, size in enumerate((None,) if spec.shape is None else spec.shape):
        guess = GUESSED_SIZE if axis else 1
        if isinstance(size, str):
            size = sizes.setdefault(size, guess)
        shape.append(guess if size is None else size)
    return tuple(shape)


def _make_up(spec: TensorSpec, shape: Shape, random: np.random.Generator) -> Array:
    if spec.dtype.kind == "f":
        return np.asarray(random.standard_normal(shape, np.float32), spec.dtype)
    # 1 is the integer most likely to be valid as an index, a mask, a size and a divisor.
    return np.full(shape, "a" if spec.dtype == STRING else 1, spec.dtype)
