"""A stage that is a user's function: arrays by keyword in, a dict of arrays out."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from stageline.common.arrays import Array, as_array
from stageline.common.errors import ConfigError, InputError, suggest
from stageline.pipeline.core.plan import Part, TensorSpec
from stageline.pipeline.graph.signature import conform
from stageline.pipeline.stages import cpu
from stageline.pipeline.stages.stage import Outputs, Ran, Upcoming
from stageline.pipeline.stages.userfile import import_file, pin, user_code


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
        _function(part.path, part.function)

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        part = self._part
        # The function may keep or change its arguments, so it never sees the slot itself.
        feeds = {name: array.copy() for name, array in zip(part.inputs, inputs, strict=True)}
        results = call(part.path, part.function, feeds)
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


def parameters(path: str, name: str) -> dict[str, bool]:
    """The function's parameters, and whether each one needs a value."""
    found = inspect.signature(_function(path, name)).parameters.values()
    for each in found:
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise ConfigError(f"{name}() has the parameter {each}; give each input its own name")
    return {each.name: each.default is each.empty for each in found}


def call(path: str, name: str, feeds: Mapping[str, Array]) -> dict[str, Array]:
    function = _function(path, name)
    with user_code(path):
        results = function(**feeds)
    if not isinstance(results, Mapping) or not results:
        raise TypeError(f"{name}() returned {results!r:.60}; return a dict of arrays by name")
    with _own_fault():
        return {str(key): as_array(key, value, "output") for key, value in results.items()}


@contextmanager
def _own_fault() -> Iterator[None]:
    """What is wrong with a function's outputs is no fault of the caller's inputs."""
    try:
        yield
    except InputError as error:
        raise TypeError(str(error)) from error


def _function(path: str, name: str) -> Callable[..., Any]:
    members = vars(import_file(path))
    if not callable(function := members.get(name)):
        known = (key for key, value in members.items() if inspect.isfunction(value))
        raise ConfigError(f"{path} has no function {name!r}; {suggest(name, known)}")
    return function  # type: ignore[no-any-return]
