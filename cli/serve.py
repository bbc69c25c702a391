"""`stageline serve`."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from stageline.cli.terminal import parsed
from stageline.pipeline.config.configure import configure
from stageline.pipeline.config.values import parse_address, parse_tcp_address
from stageline.server.server import serve

_PARSERS: dict[str, Callable[[str], object]] = {
    "listen": parse_address,
    "metrics": parse_tcp_address,
    "http": parse_tcp_address,
}

log = logging.getLogger(__name__)


def main(paths: Sequence[Path], token_file: Path | None, **addresses: str | None) -> None:
    configs = [*map(configure, paths)]
    flags = {
        key: parsed(f"--{key}", text, _PARSERS[key])
        for key, text in addresses.items()
        if text is not None
    }
    if token_file is not None:
        flags["token_file"] = token_file
    try:
        serve(configs, flags, _announce)
    except KeyboardInterrupt:
        log.info("stopped while loading")


def _announce(addresses: dict[str, str]) -> None:
    print("ready", *(f"{kind}={address}" for kind, address in addresses.items()), flush=True)
