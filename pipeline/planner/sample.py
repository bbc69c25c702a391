"""One typical request, to measure and warm up with."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter, ValidationError

from stageline.common.arrays import BYTES, STRING, STRINGS, Array, Shape, as_array
from stageline.common.errors import ConfigError, InputError, suggest
from stageline.pipeline.config.keys import Config
from stageline.pipeline.config.values import parse_plain
from stageline.pipeline.config.yamlfile import Unquoted
from stageline.pipeline.core.arrayfile import read_arrays
from stageline.pipeline.core.plan import Plan, TensorSpec
from stageline.pipeline.core.state import Decoder
from stageline.pipeline.graph.signature import Signature

GUESSED_SIZE = 32  # for a varying dimension other than the first, which is taken for a batch of 1
ADVICE = "give typical sizes with `shapes`, or real inputs with `sample`"

_ELEMENTS: dict[str, type] = {"f": float, "i": int, "u": int, "b": bool, "O": str, "S": bytes}
_MAX_ROWS = 8  # of a decoding step
# A measured step copies its past, which a cache that is written in place never does.
_PAST = 16


def sample_of(plan: Plan, config: Config) -> dict[str, Array]:
    """A value for each of the plan's inputs, in their order."""
    if plan.decoder:
        sample = decoding_step(plan.decoder, config)
    else:
        sample = Sampler.of(config).whole(plan.given)
        sample |= {each.input: each.zeros(sample) for each in plan.state}
    return {spec.name: sample[spec.name] for spec in plan.inputs}


def decoding_step(decoder: Decoder, config: Config) -> dict[str, Array]:
    """One new token for each sequence of a group, of which every worker has one."""
    assert config.generate
    workers = sum(stage.workers for stage in config.line)
    rows = min(_MAX_ROWS, math.ceil(config.generate.max_sequences / workers))
    past = min(_PAST, config.generate.context(decoder) - 1)
    random = np.random.default_rng(0)
    values = {
        "tokens": random.integers(decoder.vocabulary, size=(rows, 1)),
        "mask": np.ones((rows, past + 1)),
        "positions": np.full((rows, 1), past),
    }
    step = {
        each.name: values.get(each.role, np.ones((1,) * each.rank)).astype(each.dtype)
        for each in decoder.inputs
    }
    for each in decoder.cache:
        shape = rows, each.heads, past, each.head_size
        step[each.past] = random.standard_normal(shape, np.float32).astype(each.dtype)
    return step


class Sampler:
    """A source of samples: the inputs that are `given`, and made-up values for the rest."""

    def __init__(
        self,
        shapes: Mapping[str, Shape],
        given: Path | Mapping[str, Any] | None = None,
        is_state: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._shapes = shapes
        self._given = given or {}
        self._is_state = is_state

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.shapes, config.sample, config.keeps)

    def whole(self, specs: Sequence[TensorSpec]) -> dict[str, Array]:
        """For all that callers give, so that any other name is a mistake, but for the state's."""
        given = self._read([spec.name for spec in specs])
        shapes = {name: shape for name, shape in self._shapes.items() if not self._is_state(name)}
        return _fill(specs, shapes, {n: v for n, v in given.items() if not self._is_state(n)})

    def partial(self, specs: Sequence[TensorSpec]) -> dict[str, Array]:
        """For the inputs that are known so far."""
        names = [spec.name for spec in specs]
        shapes = {name: shape for name, shape in self._shapes.items() if name in names}
        return _fill(specs, shapes, {n: v for n, v in self._read(names).items() if n in names})

    @property
    def names(self) -> list[str]:
        """Those that the sample has values under."""
        return list(self._read(["arr_0"]))

    def spec(self, name: str) -> TensorSpec:
        """For an input of which only the sample tells. State is float32 if only `shapes` does."""
        if self._is_state(name) and name not in self.names:
            if name not in self._shapes:
                raise ConfigError(
                    f"state: a function does not declare {name!r}; give its first shape under "
                    "`shapes`, or zeros of its type under `sample`"
                )
            return TensorSpec(name, np.dtype(np.float32), (None,) * len(self._shapes[name]))
        return TensorSpec.like(name, self.value(name))

    def value(self, name: str) -> Array:
        """As the sample gives it. Numbers in YAML are int64 or float32."""
        given = self._read([name])
        if name not in given:
            raise ConfigError(f"sample: there is no value for {name!r}; {suggest(name, given)}")
        value = given[name]
        with _about("sample"):
            if not isinstance(value, np.ndarray):
                cells = np.array(value, object)
                array = as_array(name, _guess_cells(cells)).reshape(cells.shape)
                value = array.astype(np.float32) if array.dtype.kind == "f" else array
            return as_array(name, value)

    def _read(self, names: Sequence[str]) -> Mapping[str, Any]:
        with _about("sample"):
            return read_arrays(self._given, names) if isinstance(self._given, Path) else self._given


def _fill(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Shape], given: Mapping[str, Any]
) -> dict[str, Array]:
    signature = Signature(specs)
    with _about("sample"):
        arrays = signature.check({n: _typed(signature.spec(n), v) for n, v in given.items()})
    known = {**shapes, **{name: array.shape for name, array in arrays.items()}}
    with _about("shapes"):
        sizes = _named_sizes(signature, known)
    _guess_named_sizes(specs, sizes)
    random = np.random.default_rng(0)
    for spec in signature.missing(arrays):
        shape = known[spec.name] if spec.name in known else _guess_shape(spec, sizes)
        try:
            arrays[spec.name] = _make_up(spec, shape, random)
        except (MemoryError, ValueError) as error:
            raise ConfigError(f"shapes: {spec.name!r} is too large as {list(shape)}") from error
    return {spec.name: arrays[spec.name] for spec in specs}


@contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{key}: {error}") from error


def _guess_cells(cells: Array) -> list[Any]:
    """Among text, what looks like a number is text too."""
    guessed = [parse_plain(each) if isinstance(each, Unquoted) else each for each in cells.flat]
    is_text = any(isinstance(each, str) for each in guessed)
    return (
        [each if isinstance(each, bytes) else str(each) for each in cells.flat]
        if is_text
        else guessed
    )


def _typed(spec: TensorSpec, value: Any) -> Array:
    """Values written into the configuration, where a YAML file has left them as text."""
    if isinstance(value, np.ndarray):
        return value
    cells = np.array(value, object)
    if any(isinstance(cell, bytes) != (spec.dtype == BYTES) for cell in cells.flat):
        raise InputError(f"input {spec.name!r} must be {spec}; bytes are written as `!!binary`")
    element = TypeAdapter[Any](_ELEMENTS[spec.dtype.kind])
    try:
        typed = [element.validate_python(cell) for cell in cells.flat]
    except ValidationError as error:
        found = error.errors()[0]["input"]
        raise InputError(f"input {spec.name!r} must be {spec}, but holds {found!r}") from error
    numbers = None if typed else spec.dtype  # the signature checks that they fit their type
    return np.array(typed, STRING if spec.dtype in STRINGS else numbers).reshape(cells.shape)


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


def _guess_named_sizes(specs: Sequence[TensorSpec], sizes: dict[str, int]) -> None:
    """Add the names that `sizes` lacks. One such as `past + new` stays the sum of its terms."""
    guesses: dict[str, int] = {}
    for spec in specs:
        for axis, name in enumerate(spec.shape or ()):
            if isinstance(name, str):
                guesses.setdefault(name, _guess(axis))

    def size_of(term: str) -> int:
        guess = guesses.get(term, GUESSED_SIZE)
        return int(term) if term.isdecimal() else sizes.setdefault(term, guess)

    sums = {name: [term.strip() for term in name.split("+")] for name in guesses if "+" in name}
    for name, terms in sums.items():
        unknown = [term for term in terms if term not in sizes and not term.isdecimal()]
        if name in sizes and unknown:  # each later term gets 1, and the first one the rest
            sizes |= dict.fromkeys(unknown[1:], 1) | {unknown[0]: 0}
            sizes[unknown[0]] = max(0, sizes[name] - sum(map(size_of, terms)))
    for name in guesses:
        sizes.setdefault(name, sum(map(size_of, sums.get(name, [name]))))


def _guess(axis: int) -> int:
    return GUESSED_SIZE if axis else 1


def _guess_shape(spec: TensorSpec, sizes: Mapping[str, int]) -> Shape:
    return tuple(
        _guess(axis) if size is None else sizes[size] if isinstance(size, str) else size
        for axis, size in enumerate((None,) if spec.shape is None else spec.shape)
    )


def _make_up(spec: TensorSpec, shape: Shape, random: np.random.Generator) -> Array:
    if spec.dtype.kind == "f":
        return np.asarray(random.standard_normal(shape, np.float32), spec.dtype)
    # 1 is the integer most likely to be valid as an index, a mask, a size and a divisor.
    return np.full(shape, "a" if spec.dtype == STRING else 1, spec.dtype)
