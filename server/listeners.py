"""Listening sockets for an address, bound as gRPC would bind it."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from stageline.pipeline.config.values import TcpAddress, UnixAddress
from stageline.server.ports import check_free, unusable

_BACKLOG = 4096


@contextmanager
def listening(
    address: TcpAddress | UnixAddress, setting: str = "--listen"
) -> Iterator[tuple[list[socket.socket], TcpAddress | UnixAddress]]:
    """The sockets, and the address with the port that they got."""
    with ExitStack() as stack:
        try:
            check_free(address)
            if isinstance(address, UnixAddress):
                sockets = [_bind_path(address.path, stack)]
            else:
                sockets = _bind_host(address, stack)
                address = replace(address, port=sockets[0].getsockname()[1])
        except OSError as error:
            raise unusable(address, error, setting) from error
        yield sockets, address


def _bind_path(path: str, stack: ExitStack) -> socket.socket:
    if Path(path).is_socket():  # nobody listens on it
        Path(path).unlink()
    sock = stack.enter_context(socket.socket(socket.AF_UNIX))
    sock.bind(path)
    stack.callback(Path(path).unlink, missing_ok=True)
    sock.listen(_BACKLOG)
    return sock


def _bind_host(address: TcpAddress, stack: ExitStack) -> list[socket.socket]:
    """Either wildcard means both IPv4 and IPv6. A name means those of its addresses that exist."""
    found = socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)
    hosts = [str(each[4][0]) for each in found]
    if address.host == "localhost":
        hosts += "127.0.0.1", "::1"
    if hosts[0] in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
        hosts = ["::"]
    sockets: list[socket.socket] = []
    failures = []
    for host in dict.fromkeys(hosts):
        port = sockets[0].getsockname()[1] if sockets else address.port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            sock = socket.create_server(
                (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=":" in host
            )
            sockets.append(stack.enter_context(sock))
        except (OSError, ValueError) as error:
            failures.append(error)
    if not sockets:
        raise failures[0]
    return sockets
