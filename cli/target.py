"""What the commands work on: a pipeline that they start, or a server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from stageline.cli.terminal import working
from stageline.common.arrays import Array
from stageline.common.calls import Calls
from stageline.common.errors import ConfigError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.plan import TensorSpec
from stageline.pipeline.planner.sample import Sampler
from stageline.proto.credentials import read_token

if TYPE_CHECKING:
    from stageline.client import Client
    from stageline.pipeline.pipeline import Pipeline

SCHEME = "grpc://"

Kind = Literal["state", "generate"] | None  # what a pipeline's sequences are, if it has any


class Endpoint(NamedTuple):
    """A configuration to start, or a server's address with the files for reaching it."""

    where: str
    token_file: Path | None
    ca: Path | None
    cert: Path | None
    key: Path | None

    def files(self) -> Iterator[Path | None]:
        """The files that opening it reads."""
        yield from (self.token_file, self.ca, self.cert, self.key)
        if not self.where.startswith(SCHEME):
            from stageline.pipeline.config.sources import config_files

            yield from config_files(configure(self.where))


@contextmanager
def opened(
    target: Endpoint, check: Callable[[Kind], None] = lambda _: None
) -> Iterator[tuple[Calls, Config | None]]:
    """The pipeline, and its configuration if it is local. `check` may refuse it beforehand."""
    where, token_file, *certificates = target
    if where.startswith(SCHEME):
        with connect(target) as client:
            check(kind_of(client))
            yield client, None
    elif token_file or any(certificates):
        raise ConfigError(f"a token and certificates are for a server, given as {SCHEME}ADDRESS")
    else:
        config = configure(where)
        check(kind_of(config))
        with started(config, steady=False) as pipeline:
            yield pipeline, config


def connect(target: Endpoint, pipeline: str | None = None) -> "Client":
    """One of several pipelines can also be named as in grpc://HOST:PORT#NAME."""
    from stageline.client import Client

    where, token_file, *certificates = target
    address, _, named = where.partition("#")
    token = read_token(token_file) if token_file else None
    return Client(address, pipeline or named or None, token, *certificates)


@contextmanager
def started(config: Config, steady: bool = True) -> Iterator["Pipeline"]:
    """A running pipeline. If `steady`, it does not rebalance, since a report is about its cuts."""
    config = config.model_copy(update={"rebalance": None}) if steady else config
    with working("starting"):
        from stageline.pipeline.pipeline import Pipeline

        pipeline = Pipeline(config)
    try:
        yield pipeline
    finally:
        pipeline.stop(timeout=0)  # only Ctrl-C or an error leaves work behind


def kind_of(source: Config | Calls) -> Kind:
    keys = dict(source) if isinstance(source, Config) else source.describe()
    return "generate" if keys.get("generate") else "state" if keys.get("state") else None


def sample_for(pipeline: Calls, config: Config | None, file: Path | None) -> dict[str, Array]:
    """The request in `file`, or else the configuration's."""
    specs = [TensorSpec.from_description(spec) for spec in pipeline.describe()["inputs"]]
    sampler = Sampler.of(config) if config and not file else Sampler({}, file)
    return sampler.whole(specs)
