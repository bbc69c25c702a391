"""`stageline worker`."""

from pathlib import Path

from pydantic import TypeAdapter

from stageline.cli.terminal import parsed
from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import Size, TlsConfig
from stageline.pipeline.config.values import parse_address
from stageline.proto.credentials import read_token
from stageline.server.worker import serve_worker


def main(
    listen: str,
    token_file: Path,
    cert: Path | None,
    key: Path | None,
    cache_size: str,
    allow_python: bool,
) -> None:
    if bool(cert) != bool(key):
        raise ConfigError("TLS needs both --cert and --key")
    tls = TlsConfig.model_construct(cert=cert, key=key) if cert and key else None
    try:
        size: int = TypeAdapter(Size).validate_python(cache_size)
    except ValueError as error:
        raise ConfigError("--cache-size: give a size, such as 20GiB") from error
    address, token = parsed("--listen", listen, parse_address), read_token(token_file)
    serve_worker(
        address, token, tls, size, allow_python, lambda at: print(f"ready grpc={at}", flush=True)
    )
