"""A stage that is a user's function or class: arrays by keyword in, a dict of arrays out."""

import inspect
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from stageline.common.arrays import Array, as_array, is_absent
from stageline.common.errors import ConfigError, InputError, suggest
from stageline.pipeline.core.plain import from_plain
from stageline.pipeline.core.plan import Part, TensorSpec
from stageline.pipeline.graph.signature import conform
from stageline.pipeline.stages import cpu
from stageline.pipeline.stages.stage import Outputs, Ran, Upcoming
from stageline.pipeline.stages.userfile import import_file, pin, user_code

_NAMED = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


class PythonStage:
    """A `Stage` that calls the function."""

    replay = "none"
    on_cpu: Sequence[str] = ()

    def __init__(self, part: Part) -> None:
        self._part = part
        self._specs = [
            TensorSpec(*each, None) for each in zip(part.outputs, part.types, strict=True)
        ]
        self.device_name = cpu.probe()[0].name
        pin(part.path, part.script)
        prepare(part)

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        part = self._part
        # The function may keep or change its arguments, so it never sees the slot itself.
        named = zip(part.inputs, inputs, strict=True)
        results = call(part, {name: array.copy() for name, array in named if not is_absent(array)})
        if results.keys() != set(part.outputs):
            raise ValueError(f"it returned {list(results)}, but for the sample {part.outputs}")
        started = time.monotonic()
        with _own_fault():
            outputs.write([conform(spec, results[spec.name], "output") for spec in self._specs])
        return Ran("eager", time.monotonic() - started)

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        return []

    def close(self) -> None:
        pass


def parameters(part: Part) -> dict[str, bool]:
    """The parameters that are left for inputs, and whether each one needs a value."""
    target, params = _find(part.path, part.function), _keywords(part.params)
    _check_params(target, params)
    if inspect.isclass(target):
        is_bound = inspect.isfunction(inspect.getattr_static(target, "__call__"))
        found = list(inspect.signature(target.__call__).parameters.values())[is_bound:]
    else:
        found = [p for p in inspect.signature(target).parameters.values() if p.name not in params]
    for each in found:
        if each.kind not in _NAMED:
            raise ConfigError(
                f"{part.function}() has the parameter {each}; give each input its own name"
            )
    return {each.name: each.default is each.empty for each in found}


def prepare(part: Part) -> None:
    """Import its file, and make the instance if it is a class."""
    _callable(part.path, part.function, part.params)


def call(part: Part, feeds: Mapping[str, Array]) -> dict[str, Array]:
    function = _callable(part.path, part.function, part.params)
    with user_code(part.path):
        results = function(**feeds)
    if not isinstance(results, Mapping) or not results:
        raise TypeError(
            f"{part.function}() returned {results!r:.60}; return a dict of arrays by name"
        )
    with _own_fault():
        return {str(key): as_array(key, value, "output") for key, value in results.items()}


@contextmanager
def _own_fault() -> Iterator[None]:
    """What is wrong with a function's outputs is no fault of the caller's inputs."""
    try:
        yield
    except InputError as error:
        raise TypeError(str(error)) from error


@cache
def _callable(path: str, name: str, params: str) -> Callable[..., Any]:
    bound = partial(target := _find(path, name), **_keywords(params))
    with user_code(path):
        return bound() if inspect.isclass(target) else bound


def _keywords(params: str) -> dict[str, Any]:
    """JSON alone would make text of the keys in {0: cat, 1: dog}."""
    return dict(from_plain(json.loads(params))) if params else {}


def _find(path: str, name: str) -> Any:
    members = vars(import_file(path))
    if not callable(target := members.get(name)):
        known = (k for k, v in members.items() if inspect.isfunction(v) or inspect.isclass(v))
        raise ConfigError(f"{path} has no function or class {name!r}; {suggest(name, known)}")
    if inspect.isclass(target) and "__call__" not in dir(target):
        raise ConfigError(f"the class {name} needs a method `__call__`, which takes its inputs")
    return target


def _check_params(target: Any, params: Mapping[str, object]) -> None:
    found = inspect.signature(target).parameters.values()
    names = [each.name for each in found if each.kind in _NAMED]
    for key in () if any(each.kind is each.VAR_KEYWORD for each in found) else params:
        if key not in names:
            raise ConfigError(
                f"`params` has {key!r}, which it does not take; {suggest(key, names)}"
            )
    for each in found if inspect.isclass(target) else ():
        if each.kind in _NAMED and each.default is each.empty and each.name not in params:
            raise ConfigError(f"its class needs {each.name!r}; give that under `params`")
