"""`stageline serve`."""

import logging
from pathlib import Path

from stageline.pipeline.configure import configure
from stageline.pipeline.values import parse_address, parse_tcp_address
from stageline.proto.errors import ConfigError
from stageline.server.server import serve

log = logging.getLogger(__name__)


def main(path: Path, listen: str | None, metrics: str | None) -> None:
    config = configure(path)
    flags: dict[str, object] = {}
    for name, text, parse in (
        ("listen", listen, parse_address),
        ("metrics", metrics, parse_tcp_address),
    ):
        try:
            flags |= {} if text is None else {name: parse(text)}
        except ValueError as error:
            raise ConfigError(f"--{name}: {error}") from error
    config = config.model_copy(update={"server": config.server.model_copy(update=flags)})

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("stageline").setLevel(logging.INFO)
    try:
        serve(config, _announce)
    except KeyboardInterrupt:
        log.info("stopped while loading")


def _announce(grpc: str, metrics: str) -> None:
    print(f"ready grpc={grpc} metrics=http://{metrics}/metrics", flush=True)
