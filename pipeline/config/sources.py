"""The files that a configuration reads, which no command may replace."""

from collections.abc import Iterator
from pathlib import Path

from stageline.pipeline.bundle.artifact import with_imports
from stageline.pipeline.config.keys import Config, Section
from stageline.pipeline.core.hub import fetch
from stageline.pipeline.graph.datafile import model_files


def config_files(config: Config) -> Iterator[Path]:
    """Its own file, those that its keys name, and those that they refer to."""
    yield from filter(None, [config.file, config.bundle])
    yield from _paths_in(config)
    if config.bundle:
        return
    for script in filter(Path.is_file, config.scripts):
        yield from with_imports(script)
    for source in filter(None, [config.model, *(stage.model for stage in config.line)]):
        yield from (file.path for file in model_files(source))
    if config.generate and config.generate.tokenizer:
        yield fetch(config.generate.tokenizer)


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, Section | list | tuple):  # a section iterates as (key, value)
        for each in value:
            yield from _paths_in(each)
