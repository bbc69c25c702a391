"""The way to an address: straight, or through the HTTP proxy that gRPC would use for it."""

import base64
import http.client
import ipaddress
import os
import socket
from contextlib import closing
from urllib.parse import SplitResult, unquote, urlsplit

from stageline.pipeline.config.values import TcpAddress, UnixAddress
from stageline.proto.credentials import is_here


def reach(address: TcpAddress | UnixAddress, timeout: float) -> socket.socket:
    """Raises OSError."""
    if isinstance(address, UnixAddress):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(timeout)
            sock.connect(address.path)
            return sock.dup()
    if proxy := proxy_for(address):
        return _tunnel(proxy, address, timeout)
    return _connect(address, timeout)


def proxy_for(address: TcpAddress) -> SplitResult | None:
    """As in gRPC, the first variable that is set decides, and only `http://` proxies count."""
    proxy = urlsplit(_first_set("grpc_proxy", "https_proxy", "http_proxy"))
    if proxy.scheme != "http" or not proxy.hostname or is_here(str(address)):
        return None
    exceptions = _first_set("no_grpc_proxy", "no_proxy").lower().replace(",", " ").split()
    return None if any(_covers(each, address.host) for each in exceptions) else proxy


def _first_set(*names: str) -> str:
    return next((os.environ[name] for name in names if name in os.environ), "")


def _covers(exception: str, host: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(exception, strict=False)
    except ValueError:
        return host.endswith(exception)


def _connect(address: TcpAddress, timeout: float) -> socket.socket:
    """A name's addresses share the time, so that a silent one leaves some for the others."""
    count = len(socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM))
    return socket.create_connection((address.host, address.port), timeout / count)


def _tunnel(proxy: SplitResult, address: TcpAddress, timeout: float) -> socket.socket:
    """A worker says nothing until it is greeted, so no byte of its own is read with the reply."""
    at = TcpAddress(proxy.hostname or "", proxy.port or 443)
    request = f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n"
    if user := unquote(proxy.netloc.rpartition("@")[0]):
        request += f"Proxy-Authorization: Basic {base64.b64encode(user.encode()).decode()}\r\n"
    try:
        with _connect(at, timeout) as sock:
            sock.sendall(f"{request}\r\n".encode())
            with closing(http.client.HTTPResponse(sock, method="CONNECT")) as reply:
                reply.begin()
            if reply.status // 100 != 2:
                raise OSError(f"it answers {reply.status} {reply.reason:.100}")
            return sock.dup()
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "strerror", None) or error
        raise OSError(f"the proxy at {at} failed: {reason}; see `no_proxy`") from error
