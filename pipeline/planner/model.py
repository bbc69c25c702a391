"""A model as the planner asks about it. It is read, and ONNX imported, only for a new question."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from stageline.common.arrays import Array
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.cache import cached
from stageline.pipeline.core.fingerprint import SourceFile
from stageline.pipeline.core.memo import remember
from stageline.pipeline.core.plan import Part, TensorSpec, UserOperator, libraries_of
from stageline.pipeline.core.state import Decoder
from stageline.pipeline.graph.datafile import model_files
from stageline.pipeline.planner.placing import Placed
from stageline.pipeline.planner.sample import decoding_step

if TYPE_CHECKING:
    from stageline.pipeline.graph.model import Model

Value = TypeVar("Value")
Outputs = list[tuple[TensorSpec, str]]  # each with the name of the tensor behind it


class LazyModel:
    """A model's files. Cutting it uses its graph up, so that has to be the last question."""

    def __init__(
        self, source: str, ops: tuple[UserOperator, ...] = (), settable: tuple[str, ...] = ()
    ) -> None:
        """Of its inputs that have defaults, only the `settable` ones count as inputs."""
        self.source, self._ops, self._files = source, ops, model_files(source)
        self._path, self._settable = self._files[0].path, settable
        self.inputs, self.outputs = self.remember(
            "ends", lambda: (self._model.inputs, self._model.outputs)
        )

    @property
    def stamps(self) -> list[object]:
        return [file.stamp for file in self._files]

    def remember(self, key: object, make: Callable[[], Value], folder: Path | None = None) -> Value:
        """`key` has to hold all that the answer depends on, but for the model."""
        files = [*self._files, *(SourceFile(Path(each)) for each in libraries_of(self._ops))]
        return remember((key, self._path.name, self._ops, self._settable), make, files, folder)

    def decoder(self) -> Decoder:
        def find() -> Decoder:
            from stageline.pipeline.graph.decoder import find_decoder

            return find_decoder(self._model)

        return self.remember("decoder", find)

    def whole(self, folder: Path) -> Part:
        """If possible in its original file."""
        from stageline.pipeline.graph.reader import runnable
        from stageline.pipeline.graph.split import used_operators

        return Part(
            str(runnable(self._path, folder, [spec.name for spec in self.inputs if spec.default])),
            [spec.name for spec in self.inputs],
            list(dict.fromkeys(spec.name for spec, _ in self.outputs)),
            ops=used_operators(self._model.graph, self._model.graph.nodes),
        )

    def cut(
        self,
        line: Sequence[Placed],
        sample: Callable[[], Mapping[str, Array]],
        state: Mapping[str, str],
        folder: Path,
    ) -> list[Part]:
        """Write the parts into `folder`, which this creates. `state` has each input's output."""

        def cut() -> list[Part]:
            from stageline.pipeline.partition.kept import find_state
            from stageline.pipeline.planner.cutting import cut_model

            # Whole, it is left to ONNX Runtime, or to the GPU stage that loads it.
            model = self._model.widened() if len(line) > 1 else self._model
            return cut_model(model, line, sample, find_state(model.graph, state.items()), folder)

        measurements = _measurements(line)
        shapes = measurements and {name: array.shape for name, array in sample().items()}
        key = "parts", line, measurements, shapes, state
        return _within(folder, cut() if _is_live(line) else self.remember(key, cut, folder))

    def cut_decoder(
        self, line: Sequence[Placed], decoder: Decoder, config: Config, folder: Path
    ) -> tuple[Decoder, list[TensorSpec], Outputs, list[Part]]:
        """Like `cut`. The rewritten model has a decoder, inputs and outputs of its own."""

        def cut() -> tuple[Decoder, list[TensorSpec], Outputs, list[Part]]:
            from stageline.pipeline.graph.decoder import fitted
            from stageline.pipeline.graph.decoding import for_decoding
            from stageline.pipeline.partition.kept import find_cache
            from stageline.pipeline.planner.cutting import cut_model

            assert config.generate
            model = for_decoding(self._model, decoder)
            own = fitted(decoder, model)
            tokens = config.generate.context(own) * config.generate.max_sequences
            cache = find_cache(model.graph, own, tokens)
            parts = cut_model(model, line, partial(decoding_step, own, config), cache, folder)
            return own, model.inputs, model.outputs, parts

        key = "decoder's parts", line, _measurements(line), decoder, config.generate
        own, inputs, outputs, parts = cut() if _is_live(line) else self.remember(key, cut, folder)
        return own, inputs, outputs, _within(folder, parts)

    @cached_property
    def _model(self) -> "Model":
        from stageline.pipeline.graph.model import load_model

        return load_model(self.source, ops=self._ops, fetched=self._path, settable=self._settable)


def _is_live(line: Sequence[Placed]) -> bool:
    """Whether it has the speeds of a moment, for which no later start will ask."""
    return any(stage.slowdown != 1 for stage in line)


def _measurements(line: Sequence[Placed]) -> str | None:
    """A name for the measurements that the cuts rest on, which goes when those are deleted."""
    if all(stage.config.until for stage in line[:-1]):
        return None
    return cached(("name",), secrets.token_hex)


def _within(folder: Path, parts: Sequence[Part]) -> list[Part]:
    """Point the parts at `folder`, since a remembered part has the path of an earlier start."""
    return [replace(part, path=str(folder / Path(part.path).name)) for part in parts]
