"""Tokens and certificates. gRPC would take a bad one, and fail later without saying why."""

import ipaddress
import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path

import grpc

from stageline.common.errors import ConfigError

File = str | os.PathLike[str]

MAX_TOKEN = 4096


def check_token(token: str, source: str = "the token") -> str:
    if not re.fullmatch(f"[!-~]{{1,{MAX_TOKEN}}}", token := token.strip()):
        raise ConfigError(
            f"{source} must be one word of up to {MAX_TOKEN} ASCII characters; "
            "make one with `openssl rand -hex 32`"
        )
    return token


def read_token(path: File) -> str:
    return check_token(_read(path), f"the token in {path}")


def read_authorities(path: File) -> bytes:
    text = _read(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(os.path.expanduser(path))
    except ssl.SSLError as error:
        raise ConfigError(f"{path} holds no certificate in PEM format") from error
    return text.encode()


def read_identity(cert: File, key: File) -> tuple[bytes, bytes]:
    """The key and the chain of certificates."""

    def no_password() -> str:
        raise ConfigError(f"{key} has a password; remove it with `openssl pkey`")

    pair = _read(key).encode(), read_authorities(cert)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(os.path.expanduser(cert), os.path.expanduser(key), no_password)
    except ssl.SSLError as error:
        raise ConfigError(f"{key} is not the private key of {cert} in PEM format") from error
    return pair


def open_channel(
    address: str,
    options: Mapping[str, int],
    ca: File | None,
    cert: File | None = None,
    key: File | None = None,
) -> grpc.Channel:
    """The channel has TLS if any certificate is given."""
    if bool(cert) != bool(key):
        raise ConfigError("a client certificate needs both `cert` and `key`")
    if is_here(address):  # a proxy would take it for its own machine
        options = {**options, "grpc.enable_http_proxy": 0}
    if not (ca or cert):
        return grpc.insecure_channel(address, list(options.items()))
    identity = read_identity(cert, key) if cert and key else ()
    credentials = grpc.ssl_channel_credentials(read_authorities(ca) if ca else None, *identity)
    return grpc.secure_channel(address, credentials, list(options.items()))


def is_here(target: str) -> bool:
    """Whether a gRPC target names this machine. 0.0.0.0 does, and a server may print that."""
    if target.startswith(("unix:", "unix-abstract:")):
        return True
    address = re.sub(r"^(dns|ipv4|ipv6):(//[^/]*/)?", "", target.lower())
    host = re.sub(r":\d+$", "", address).strip("[]").removesuffix(".")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.rpartition(".")[2] == "localhost"
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_loopback or ip.is_unspecified


def _read(path: File) -> str:
    try:
        return Path(os.path.expanduser(path)).read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path!s:.200}: {error.strerror}") from error
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text; save it as that") from error
