"""How a connection begins. Each end proves that it has the token, which never travels.

    dialler                                     worker
    hello: magic, version, TLS?, nonce    ->
                                          <-    hello
                         TLS begins here, if both have it
    proof                                 ->
                                          <-    proof, or nothing if the token is wrong
    proof of the greeting, greeting       ->
                                          <-    why it refuses, or nothing

A proof is an HMAC of both hellos, so it is of no use on another connection. The dialler's comes
first, so that a stranger gets nothing from a worker to test guesses against. The greeting comes
last, so that it goes to no stranger.
"""

import hmac
import secrets
import socket
import ssl
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from stageline.pipeline.config.values import TcpAddress, parse_address
from stageline.pipeline.remote.connection import Connection
from stageline.pipeline.remote.frames import MAX_HEADER
from stageline.pipeline.remote.link import Broken
from stageline.pipeline.remote.proxy import reach
from stageline.pipeline.remote.tls import Tls

MAGIC = b"\x89stage\r\n"  # neither HTTP/2 nor TLS begins with its first byte
VERSION = 1

Serve = Callable[[Connection], None]
Accept = Callable[[bytes], Serve]  # takes a greeting, and raises Broken to refuse it

_HELLO = struct.Struct("<8sH?32s")
_PROOF = 32  # bytes


def dial(
    address: str, token: str, ca: bytes | None, greeting: bytes, name: str, timeout: float
) -> Connection:
    """Connect to a worker, with TLS if there is a `ca` in PEM format. Raises Broken."""
    deadline = time.monotonic() + timeout
    try:
        target = parse_address(address)
        host = target.host.removesuffix(".") if isinstance(target, TcpAddress) else "localhost"
        tls = Tls.towards(host, ca) if ca else None
        with ExitStack() as unfinished:
            sock = unfinished.enter_context(reach(target, timeout))
            talk = _Handshake(sock, token, deadline)
            talk.open(tls, dialling=True)
            talk.say(talk.proof(b"dialler"))
            if not (proof := talk.hear(_PROOF)):
                raise Broken(
                    "the worker refuses the token; give it the same as `workers.token_file`"
                )
            if not hmac.compare_digest(proof, talk.proof(b"worker")):
                raise Broken("what answers there does not have the token")
            talk.say(talk.proof(b"greeting", greeting) + greeting)
            if refusal := talk.hear(MAX_HEADER):
                raise Broken(refusal.decode(errors="replace"))
            connection = Connection(sock, tls, name)
            unfinished.pop_all()
            return connection
    except ssl.SSLCertVerificationError as error:
        problem = error.verify_message.rstrip(".")
        raise Broken(f"{name}: its certificate does not fit `workers.ca`: {problem}") from error
    except TimeoutError as error:
        raise Broken(f"{name}: no answer came in {timeout:g} s") from error
    except (OSError, ValueError) as error:
        raise Broken(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def answer(
    sock: socket.socket,
    token: str,
    context: ssl.SSLContext | None,
    accept: Accept,
    name: str,
    deadline: float,
) -> tuple[Serve, Connection]:
    """The worker's side. Raises OSError, and only then does the socket stay the caller's."""
    tls = Tls(context) if context else None
    talk = _Handshake(sock, token, deadline)
    talk.open(tls, dialling=False)
    if not hmac.compare_digest(talk.hear(_PROOF), talk.proof(b"dialler")):
        talk.say(b"")
        raise Broken("the token is wrong")
    talk.say(talk.proof(b"worker"))
    message = talk.hear(_PROOF + MAX_HEADER)
    proof, greeting = message[:_PROOF], message[_PROOF:]
    try:
        if not hmac.compare_digest(proof, talk.proof(b"greeting", greeting)):
            raise Broken("the greeting is damaged")
        serve = accept(greeting)
    except (Broken, ValueError) as refusal:
        talk.say(str(refusal).encode(errors="replace")[:MAX_HEADER] or b"the worker refuses")
        raise Broken(str(refusal)) from refusal
    # What was accepted is always served, since it may hold something. It will find the link broken.
    with suppress(OSError):
        talk.say(b"")
    return serve, Connection(sock, tls, name)


class _Handshake:
    """One end's messages, all within one deadline. It reads nothing that comes after them."""

    def __init__(self, sock: socket.socket, token: str, deadline: float) -> None:
        self._socket, self._token, self._deadline = sock, token.encode(), deadline
        self._tls: Tls | None = None
        self._hellos = b""
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def open(self, tls: Tls | None, dialling: bool) -> None:
        ours = _HELLO.pack(MAGIC, VERSION, bool(tls), secrets.token_bytes(32))
        self._send(ours)
        if (magic := self._read(len(MAGIC))) != MAGIC:
            raise Broken("what answers there is something else; start `stageline worker` there")
        theirs = magic + self._read(_HELLO.size - len(MAGIC))
        _, version, has_tls, _ = _HELLO.unpack(theirs)
        if version != VERSION:
            raise Broken("the other end has another version; install the same on both")
        if has_tls != bool(tls):
            remedy = "has TLS; set" if has_tls else "has no TLS; give it --cert and --key, or drop"
            raise Broken(
                f"the worker {remedy} `workers.ca`" if dialling else "only one end has TLS"
            )
        self._hellos = ours + theirs if dialling else theirs + ours
        if tls:
            while not tls.shake_hands():
                self._send(tls.seal())
                tls.feed(self._receive(1 << 14))
            self._tls = tls  # the handshake's last bytes leave with the next message

    def proof(self, role: bytes, message: bytes = b"") -> bytes:
        return hmac.digest(self._token, self._hellos + role + b"\0" + message, "sha256")

    def say(self, message: bytes) -> None:
        data = len(message).to_bytes(4, "little") + message
        self._send(self._tls.seal(data) if self._tls else data)

    def hear(self, limit: int) -> bytes:
        if (size := int.from_bytes(self._read(4), "little")) > limit:
            raise Broken(f"a message of {size:,} bytes is over the handshake's {limit:,}")
        return self._read(size)

    def _read(self, size: int) -> bytes:
        data, done = memoryview(bytearray(size)), 0
        while done < size:
            if not self._tls:
                count = len(some := self._receive(size - done))
                data[done : done + count] = some
            elif not (count := self._tls.open_into(data[done:])):
                self._tls.feed(self._receive(1 << 14))
            done += count
        return bytes(data)

    def _send(self, data: bytes) -> None:
        self._timed().sendall(data, socket.MSG_NOSIGNAL)

    def _receive(self, most: int) -> bytes:
        if not (data := self._timed().recv(most)):
            raise Broken("the other end hung up during the handshake")
        return data

    def _timed(self) -> socket.socket:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._socket.settimeout(left)
        return self._socket
