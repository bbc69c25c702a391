"""A worker's port in the test's own process, and both ends of a link to it."""

import queue
import threading
from contextlib import ExitStack

import trustme

from stageline.pipeline.config.values import parse_address
from stageline.pipeline.remote.handshake import dial
from stageline.pipeline.remote.tls import server_context
from stageline.server.listeners import listening
from stageline.server.worker_port import WorkerPort

TOKEN = "the-workers-own-token"


def certify(folder, *names, common_name=None):
    """The authority's PEM, and a file with a certificate for these names and its key."""
    authority, path = trustme.CA(), folder / "own.pem"
    certificate = authority.issue_cert(*names, common_name=common_name)
    certificate.private_key_and_cert_chain_pem.write_to_path(path)
    return authority.cert_pem.bytes(), path


class LinkPort(ExitStack):
    """Hands the test each link that it accepts. All end when it is closed."""

    def __init__(self, listen="127.0.0.1:0", tls=None, accept=None):
        super().__init__()
        self.ca, own = tls or (None, None)
        self.greetings, self.accepted = [], queue.SimpleQueue()
        self._over = threading.Event()
        self.callback(self._over.set)
        port = WorkerPort(TOKEN, own and server_context(own, own), accept or self._accept)
        listeners, address = self.enter_context(listening(parse_address(listen)))
        self.enter_context(port.serving(listeners, address))
        self.address = str(address)

    def dial(self, address=None, **changes):
        usual = {"token": TOKEN, "ca": self.ca, "greeting": b"", "name": "a to b", "timeout": 10}
        connection = dial(address or self.address, **usual | changes)
        self.callback(connection.close)
        return connection

    def pair(self, address=None):
        return self.dial(address), self.accepted.get(timeout=10)

    def _accept(self, greeting):
        self.greetings.append(greeting)
        return lambda connection: self.accepted.put(connection) or self._over.wait()
