"""What the commands work on: a pipeline that they start, or a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from stageline.cli.terminal import working
from stageline.pipeline.config import Config
from stageline.pipeline.configure import configure
from stageline.pipeline.plan import TensorSpec
from stageline.pipeline.planning.sample import Sampler
from stageline.proto.arrays import Array
from stageline.proto.calls import Calls

if TYPE_CHECKING:
    from stageline.pipeline import Pipeline

SCHEME = "grpc://"


@contextmanager
def opened(target: str) -> Iterator[tuple[Calls, Config | None]]:
    if target.startswith(SCHEME):
        from stageline.client import Client

        with Client(target) as client:
            yield client, None
    else:
        config = configure(target)
        with started(config) as pipeline:
            yield pipeline, config


@contextmanager
def started(config: Config) -> Iterator["Pipeline"]:
    with working("starting"):
        from stageline.pipeline import Pipeline

        pipeline = Pipeline(config)
    try:
        yield pipeline
    finally:
        pipeline.stop(timeout=0)  # only Ctrl-C or an error leaves work behind


def sample_for(pipeline: Calls, config: Config | None, file: Path | None) -> dict[str, Array]:
    """The request in `file`, or else the configuration's."""
    specs = [TensorSpec.from_description(spec) for spec in pipeline.describe()["inputs"]]
    sampler = Sampler(config.shapes, config.sample) if config and not file else Sampler({}, file)
    return sampler.whole(specs)
