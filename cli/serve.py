"""`stageline serve`."""

import logging
from pathlib import Path

from stageline.cli.terminal import parsed
from stageline.pipeline.config.configure import configure
from stageline.pipeline.config.values import parse_address, parse_tcp_address
from stageline.server.server import serve

log = logging.getLogger(__name__)


def main(path: Path, listen: str | None, metrics: str | None, token_file: Path | None) -> None:
    config = configure(path)
    flags: dict[str, object] = {}
    if listen is not None:
        flags["listen"] = parsed("--listen", listen, parse_address)
    if metrics is not None:
        flags["metrics"] = parsed("--metrics", metrics, parse_tcp_address)
    if token_file is not None:
        flags["token_file"] = token_file
    config = config.model_copy(update={"server": config.server.model_copy(update=flags)})
    try:
        serve(config, _announce)
    except KeyboardInterrupt:
        log.info("stopped while loading")


def _announce(grpc: str, metrics: str) -> None:
    print(f"ready grpc={grpc} metrics=http://{metrics}/metrics", flush=True)
