"""What `run` and `bench` work on: a pipeline that they start, or a server."""

from collections.abc import Iterator
from contextlib import contextmanager

from stageline.cli.terminal import working
from stageline.pipeline.config import Config
from stageline.pipeline.configure import configure
from stageline.proto.calls import Calls

SCHEME = "grpc://"


@contextmanager
def opened(target: str) -> Iterator[tuple[Calls, Config | None]]:
    if target.startswith(SCHEME):
        from stageline.client import Client

        with Client(target) as client:
            yield client, None
        return

    config = configure(target)
    with working("starting"):
        from stageline.pipeline import Pipeline

        pipeline = Pipeline(config)
    try:
        yield pipeline, config
    finally:
        pipeline.stop(timeout=0)  # only Ctrl-C or an error leaves work behind
