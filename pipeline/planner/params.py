"""A Plan's weights by name: replacing them, and taking them out.

A stage file keeps its weights unfolded. One that has been taken out is an input of the file's
model, and not of the part.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open

from stageline.common.arrays import CODES, DTYPES, STRING, Array, Shape, as_array, type_name
from stageline.common.errors import InputError, suggest
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.plan import Plan, TensorSpec
from stageline.pipeline.graph.graph import name_of
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.reader import read_model
from stageline.pipeline.graph.split import save

Params = str | os.PathLike[str] | Mapping[str, ArrayLike]

_KINDS = {"F": "float", "I": "int", "U": "uint", "BF": "bfloat"}


class _Given(NamedTuple):
    """A new weight, which has not been read yet."""

    type: str
    shape: Shape
    read: Callable[[], Array]


@dataclass(frozen=True)
class _File:
    """The model of one stage."""

    stage: int
    owner: str  # the first stage of the model that it is cut from
    model: ir.Model
    weights: dict[str, ir.Value]

    def missing(self) -> list[str]:
        return [name for name, value in self.weights.items() if not value.is_initializer()]


def replace_weights(plan: Plan, config: Config, params: Params, folder: Path) -> Plan:
    """The plan with new files in `folder` for the stages that read any of `params`.

    Raises InputError unless they all fit, and leave no weight missing.
    """
    files = list(_read(plan, config))
    homes = _homes(files)
    changed = {}
    for name, given in _open(params).items():
        if name not in homes:
            raise InputError(f"no stage has a weight {name!r}; {suggest(name, _names(files))}")
        if len({file.owner for file, _ in homes[name]}) > 1:
            owner = homes[name][0][0].owner
            raise InputError(f"several models have a weight {name!r}; write '{owner}.{name}'")
        for file, value in homes[name]:
            _set(file.model.graph, value, name, given)
            changed[file.stage] = file
    if missing := [name for file in files for name in file.missing()]:
        raise InputError(
            f"{len(missing)} weight(s) are missing, such as {missing[0]!r}; "
            "give a file that has them all"
        )
    return _save(plan, list(changed.values()), folder)


def names_in(params: Params) -> set[str]:
    return set(map(str, params) if isinstance(params, Mapping) else _open(params))


def read_weights(plan: Plan, config: Config, names: Iterable[str]) -> dict[str, Array]:
    """The named weights, mapped from disk."""
    homes = _homes(list(_read(plan, config)))
    tensors = {name: homes[name][0][1].const_value for name in names}
    return {name: tensor.numpy() for name, tensor in tensors.items() if tensor}


def take_out_weights(plan: Plan, config: Config, folder: Path) -> tuple[Plan, dict[str, Array]]:
    """The plan with files in `folder` that have no weights, and the weights, mapped from disk."""
    files, arrays = list(_read(plan, config)), {}
    for name, homes in _names(files).items():
        for file, value in homes:
            assert value.const_value
            arrays[name] = array = value.const_value.numpy()
            del file.model.graph.initializers[name_of(value)]
            value.dtype, value.shape = value.const_value.dtype, ir.Shape(array.shape)
            value.const_value = None
            file.model.graph.inputs.append(value)
    return _save(plan, files, folder), arrays


def _read(plan: Plan, config: Config) -> Iterator[_File]:
    owners = {stage.name: group[0].name for group in config.groups for stage in group}
    for i, stage in enumerate(plan.stages):
        if not stage.part.function:
            model = read_model(Path(stage.part.path))
            values = [*model.graph.initializers.values(), *model.graph.inputs]
            weights = {
                name_of(value): value
                for value in values
                if value.name not in stage.part.inputs and _spec(value)
            }
            yield _File(i, owners[stage.name], model, weights)


def _spec(value: ir.Value) -> TensorSpec | None:
    """None for a type that a safetensors file and NumPy do not both have."""
    source = value.const_value or value
    dtype = DTYPES.get(source.dtype or 0, STRING)
    if dtype == STRING or source.shape is None:
        return None
    return TensorSpec(name_of(value), dtype, tuple(source.shape.numpy()))


def _names(files: Sequence[_File]) -> dict[str, list[tuple[_File, ir.Value]]]:
    """Each weight under the name that we give it, with every file that has a copy."""
    return _index(files, qualified=len({file.owner for file in files}) > 1)


def _homes(files: Sequence[_File]) -> dict[str, list[tuple[_File, ir.Value]]]:
    """Each weight under every name that we accept. Our own come last, and so count."""
    return _index(files, qualified=False) | _index(files, qualified=True) | _names(files)


def _index(files: Sequence[_File], qualified: bool) -> dict[str, list[tuple[_File, ir.Value]]]:
    index: dict[str, list[tuple[_File, ir.Value]]] = {}
    for file in files:
        for name, value in file.weights.items():
            index.setdefault(f"{file.owner}.{name}" if qualified else name, []).append(
                (file, value)
            )
    return index


def _open(params: Params) -> dict[str, _Given]:
    """A file's tensors are read one at a time, as they are written."""
    if isinstance(params, Mapping):
        arrays = {str(name): as_array(name, value, "weight") for name, value in params.items()}
        return {n: _Given(type_name(a.dtype), a.shape, a.copy) for n, a in arrays.items()}
    path = os.path.expanduser(params)
    try:
        file: Any = safe_open(path, "numpy")
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from error
    given = {}
    for name in file.keys():  # noqa: SIM118
        code, shape = (head := file.get_slice(name)).get_dtype(), head.get_shape()
        kind = code.rstrip("0123456789")
        spelt = _KINDS.get(kind, kind.lower()) + code.removeprefix(kind)
        given[name] = _Given(spelt, tuple(shape), partial(file.get_tensor, name))
    return given


def _set(graph: ir.Graph, value: ir.Value, name: str, given: _Given) -> None:
    spec = _spec(value)
    assert spec
    if (given.type, given.shape) != (type_name(spec.dtype), spec.shape):
        raise InputError(f"weight {name!r} must be {spec}, but is {given.type}{list(given.shape)}")
    if value in graph.inputs:
        graph.inputs.remove(value)
    value.const_value = ir.LazyTensor(
        lambda: ir.Tensor(given.read()),
        ir.DataType(CODES[spec.dtype]),
        ir.Shape(given.shape),
        name=value.name,
    )
    graph.register_initializer(value)


def _save(plan: Plan, files: Sequence[_File], folder: Path) -> Plan:
    folder.mkdir(exist_ok=True)
    stages = list(plan.stages)
    for file in files:
        file.model.ir_version = max(file.model.ir_version, 4)  # or weights have to be inputs too
        save(file.model, path := folder / f"{file.stage}.onnx")
        old = stages[file.stage]
        stages[file.stage] = replace(old, part=replace(old.part, path=str(path)))
    return replace(plan, stages=tuple(stages))
