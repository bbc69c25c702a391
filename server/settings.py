"""One server's settings, from the `server` keys of all its pipelines and from its flags."""

from collections.abc import Mapping, Sequence

from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import Config, ServerConfig
from stageline.pipeline.config.values import TcpAddress, UnixAddress


def merge(configs: Sequence[Config], flags: Mapping[str, object]) -> ServerConfig:
    """A key may stand in any of the files. A flag takes its place in all."""
    found: dict[str, Config] = {}
    for config in configs:
        for key in sorted(config.server.model_fields_set - flags.keys()):
            if getattr(config.server, key) is None:
                continue
            first = found.setdefault(key, config)
            if getattr(first.server, key) != getattr(config.server, key):
                raise ConfigError(
                    f"`server.{key}` is one thing in {origin(first)} and another in "
                    f"{origin(config)}; one server has one, so keep it in one file"
                )
    keys = {key: getattr(config.server, key) for key, config in found.items()}
    return ServerConfig().model_copy(update=keys | dict(flags))


def check_guarded(settings: ServerConfig) -> None:
    """TLS without `client_ca` proves who the server is, and nothing about its callers."""
    knows_callers = settings.token_file or (settings.tls and settings.tls.client_ca)
    for address in _addresses(settings):
        if not (address.is_local or knows_callers or settings.anonymous):
            raise ConfigError(
                f"{address} is beyond loopback, so anyone who can reach it could call"
                f"{', even with TLS' if settings.tls else ''}; make a token with "
                "`openssl rand -hex 32 > token.txt` and give it as `server.token_file` or "
                "--token-file, or set `server.tls.client_ca`, or allow it with "
                "`server.anonymous: true`"
            )


def allows_stop(settings: ServerConfig) -> bool:
    if settings.allow_stop is None:
        return all(address.is_local for address in _addresses(settings))
    return settings.allow_stop


def origin(config: Config) -> str:
    return str(config.file or config.bundle)


def _addresses(settings: ServerConfig) -> list[TcpAddress | UnixAddress]:
    return [settings.listen, *filter(None, [settings.http])]
