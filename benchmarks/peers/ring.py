"""Bare gRPC transfers: from this process through every host and back, with nothing parsed."""

import queue
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import grpc
import numpy as np

from benchmarks.load import Exchange
from benchmarks.network import Network
from benchmarks.peers import clients, servers
from benchmarks.peers.venvs import PROGRAMS

_PORT = 9000


@contextmanager
def ring(network: Network, x: np.ndarray) -> Iterator[Exchange]:
    streams: queue.SimpleQueue[Iterator[bytes]] = queue.SimpleQueue()
    read: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def arrive(messages: Iterator[bytes], _: grpc.ServicerContext) -> bytes:
        streams.put(messages)  # the caller reads them itself, which saves each a change of thread
        return read.get()

    def call(messages: Iterator[bytes]) -> Iterator[bytes]:
        sent = channel.stream_unary("/Ring/Pass").future(messages)
        try:
            yield from streams.get(timeout=30)
        finally:
            read.put(b"")
        sent.result()

    server, handler = grpc.server(ThreadPoolExecutor(1)), grpc.stream_unary_rpc_method_handler
    server.add_registered_method_handlers("Ring", {"Pass": handler(arrive)})
    server.add_insecure_port(f"{network.front.address}:{_PORT}")
    server.start()
    with ExitStack() as stack:
        stack.callback(lambda: server.stop(None).wait())
        for host, then in pairwise([*network.hosts, network.front]):
            ends = (f"{each.address}:{_PORT}" for each in (host, then))
            command = host.command(sys.executable, PROGRAMS / "forward.py", *ends)
            stack.enter_context(servers.listening(command, _PORT, host.address))
        channel = stack.enter_context(grpc.insecure_channel(f"{network.hosts[0].address}:{_PORT}"))
        yield clients.unparsed(call, x)
