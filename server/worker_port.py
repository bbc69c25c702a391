"""A worker's one port. Links begin with their magic bytes, and all else is passed on to gRPC."""

import logging
import secrets
import select
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from stageline.pipeline.config.values import TcpAddress, UnixAddress
from stageline.pipeline.remote.handshake import MAGIC, Accept, Serve, answer
from stageline.pipeline.remote.link import Broken
from stageline.server.budget import Budget
from stageline.server.limits import EvictingSet
from stageline.server.ports import MAX_CONNECTIONS, make_room

log = logging.getLogger(__name__)

MAX_STRANGERS = 512  # connections that have not proved the token
HANDSHAKE_SECONDS = 10
IDLE_SECONDS = 60  # for a connection to gRPC, whose pings keep it busy while it has a call

_CHUNK = 256 << 10


class PrivateAddress(UnixAddress):
    """A Unix socket in the abstract namespace, which leaves no file behind."""

    def __init__(self) -> None:
        super().__init__(f"\0stageline-{secrets.token_hex(16)}")

    def __str__(self) -> str:
        return f"unix-abstract:{self.path[1:]}"


class WorkerPort:
    """A port with a thread for each connection. One that has not proved the token may be ended."""

    def __init__(self, token: str, tls: ssl.SSLContext | None, accept: Accept) -> None:
        self.grpc_address = PrivateAddress()
        self._token, self._tls, self._accept = token, tls, accept
        limit = make_room(MAX_CONNECTIONS, share=1 / 6)  # one that is passed on has 3 descriptors
        self._room = Budget(limit)
        self._strangers = EvictingSet(min(MAX_STRANGERS, limit // 2))

    def trust(self, peer: str) -> None:
        """A call with the token has come from this `context.peer()`."""
        self._strangers.discard(peer)

    @contextmanager
    def serving(self, listeners: Sequence[socket.socket], address: object) -> Iterator[None]:
        threads = [
            threading.Thread(target=self._listen, args=(each, address), name="stageline-port")
            for each in listeners
        ]
        try:
            for thread in threads:
                thread.start()
            yield
        finally:
            for listener, thread in zip(listeners, threads, strict=True):
                _shut_down(listener)
                if thread.is_alive():
                    thread.join()

    def _listen(self, listener: socket.socket, address: object) -> None:
        ended = select.poll()
        ended.register(listener, select.POLLHUP)
        while True:
            try:
                sock, peer = listener.accept()
            except OSError:
                if ended.poll(100):  # else descriptors or memory are short for now
                    return
                continue
            if not self._room.take(1):
                sock.close()
                continue
            # gRPC will know the connection by this name, if it is passed on.
            alias = PrivateAddress()
            self._strangers.add(str(alias), partial(_shut_down, sock))
            arguments = sock, alias, f"the link from {_describe(peer)} to {address}"
            try:
                threading.Thread(target=self._serve, args=arguments, daemon=True).start()
            except RuntimeError:
                self._release(alias, sock)

    def _serve(self, sock: socket.socket, alias: PrivateAddress, name: str) -> None:
        def accept(greeting: bytes) -> Serve:
            self.trust(str(alias))
            return self._accept(greeting)

        owned: socket.socket | None = sock
        deadline = time.monotonic() + HANDSHAKE_SECONDS
        try:
            sock.settimeout(HANDSHAKE_SECONDS)
            if sock.recv(1, socket.MSG_PEEK) != MAGIC[:1]:
                self._pass_on(sock, alias)
                return
            serve, connection = answer(sock, self._token, self._tls, accept, name, deadline)
            owned = None
            try:
                with suppress(Broken):
                    serve(connection)
            finally:
                connection.close()
        except OSError as error:
            log.debug("%s: %s", name, error)
        finally:
            self._release(alias, owned)

    def _release(self, alias: PrivateAddress, sock: socket.socket | None) -> None:
        self._strangers.discard(str(alias))  # first, so that no closed socket is shut down
        if sock:
            sock.close()
        self._room.remove(1)

    def _pass_on(self, outer: socket.socket, alias: PrivateAddress) -> None:
        """Until either side ends. One thread serves both ways, since gRPC always reads."""
        if outer.family != socket.AF_UNIX:
            outer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        outer.settimeout(IDLE_SECONDS)
        with socket.socket(socket.AF_UNIX) as inner:
            inner.bind(alias.path)
            inner.connect(self.grpc_address.path)
            ways = {inner.fileno(): (inner, outer), outer.fileno(): (outer, inner)}
            readable = select.poll()
            for descriptor in ways:
                readable.register(descriptor, select.POLLIN)
            while events := readable.poll(1000 * IDLE_SECONDS):
                for descriptor, _ in events:
                    source, target = ways[descriptor]
                    if not (data := source.recv(_CHUNK)):
                        return
                    target.sendall(data, socket.MSG_NOSIGNAL)


def _describe(peer: Any) -> str:
    if not isinstance(peer, tuple):
        return "this machine"
    return str(TcpAddress(peer[0].removeprefix("::ffff:"), peer[1]))


def _shut_down(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
