"""TLS with no I/O, since an SSLSocket cannot be written by one thread while another reads it."""

import ipaddress
import os
import ssl
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any, Self


class Tls:
    """One end of a TLS session. Sealed bytes must be sent in the order in which they were made."""

    def __init__(self, context: ssl.SSLContext, host: str | None = None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, host is None, host)
        self._host = host
        self._lock = threading.Lock()

    @classmethod
    def towards(cls, host: str, ca: bytes) -> Self:
        """The end that dials. It needs a certificate for `host` that `ca` has signed."""
        return cls(_client_context(ca, by_name=not _address(host)), host)

    def shake_hands(self) -> bool:
        """Whether the handshake is over. Either way, `seal()` may have something to send."""
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        if self._host and not self._session.context.check_hostname:
            _check_address(self._session.getpeercert(), self._host)
        return True

    def seal(self, data: bytes | memoryview = b"") -> bytes:
        with self._lock:
            if data:
                self._session.write(data)
            return self._outgoing.read()

    def feed(self, sealed: bytes | memoryview) -> None:
        with self._lock:
            self._incoming.write(sealed)

    def open_into(self, view: memoryview) -> int:
        """Decrypt what has been fed, as far as it fits. Returns 0 if more must be fed."""
        session: Any = self._session
        done = 0
        while done < len(view):
            with self._lock:
                if not (self._incoming.pending or session.pending()):
                    break
                try:
                    count = session.read(len(view) - done, view[done:])
                except ssl.SSLWantReadError:
                    break
            if not count:
                raise ssl.SSLError("the other end has ended TLS")
            done += count
        return done


@lru_cache(8)
def _client_context(ca: bytes, by_name: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = by_name
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # `ca` need not be a root
    context.load_verify_locations(cadata=ca.decode("ascii", "ignore"))
    return context


def server_context(cert: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0  # no session is resumed
    context.load_cert_chain(os.path.expanduser(cert), os.path.expanduser(key))
    return context


def _check_address(certificate: Any, host: str) -> None:
    """gRPC takes the common name where there is no DNS name. OpenSSL never does for an address."""
    others = certificate.get("subjectAltName", ())
    names = [name for kind, name in others if kind == "IP Address"]
    if not any(kind == "DNS" for kind, _ in others):
        fields = (field for part in certificate["subject"] for field in part)
        names += (name for kind, name in fields if kind == "commonName")
    if _address(host) not in map(_address, names):
        error = ssl.SSLCertVerificationError()
        error.verify_message = f"it is not valid for {host}"
        raise error


def _address(host: str) -> object:
    try:
        return ipaddress.ip_address(host.strip())
    except ValueError:
        return None
