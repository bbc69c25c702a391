"""The one port of a `stageline worker`, for links and gRPC."""

import socket
from contextlib import ExitStack, suppress

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from stageline.common.errors import ConfigError
from stageline.pipeline.remote.frames import Frame
from stageline.pipeline.remote.handshake import MAGIC, dial
from stageline.pipeline.remote.link import Broken
from stageline.proto import worker_pb2 as pb
from stageline.proto.worker_pb2_grpc import WorkerStub
from stageline.server import worker_port
from tests.support.links import LinkPort, certify
from tests.support.observe import eventually
from tests.support.serving import serving, stageline

HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"  # with empty settings


def idle(stack, address, said):
    sock = stack.enter_context(socket.create_connection(address.split(":"), 30))
    sock.sendall(said)
    return sock


def wait_for_end(sock):
    with suppress(ConnectionResetError):
        while sock.recv(1 << 16):
            pass


def survey(channel):
    metadata = [("authorization", "Bearer secret")]
    return WorkerStub(channel).Survey(pb.SurveyRequest(kind="cpu"), 60, metadata)


def watch(channel):
    """A call that is open, and that ends if its connection does."""
    call = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
    next(call)
    return call


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def test_links_and_grpc_share_the_port_and_its_certificate(serve_worker, tmp_path):
    ca, own = certify(tmp_path, "127.0.0.1")
    worker = serve_worker("--cert", own, "--key", own)
    with grpc.secure_channel(worker.address, grpc.ssl_channel_credentials(ca)) as channel:
        assert survey(channel).cores
    with pytest.raises(Broken, match="refuses the token"):
        dial(worker.address, "guess", ca, b"", "a to b", 30)
    done = stageline("worker", "--listen", worker.address, "--token-file", tmp_path / "token")
    assert done.returncode == 2
    assert f"cannot listen on {worker.address}: Address already in use" in done.stderr


def test_a_unix_socket_replaces_a_dead_one_and_is_removed(serve_worker, tmp_path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path := tmp_path / "s"))
    worker = serve_worker("--listen", f"unix:{path}")
    assert worker.address == f"unix:{path}"
    with pytest.raises(ConfigError, match="already in use"):
        LinkPort(worker.address)
    assert serving(worker.address)
    worker.process.terminate()
    assert worker.process.wait(30) == 0 and not path.exists()
    path.write_text("a file")
    with pytest.raises(ConfigError, match="cannot listen"):
        LinkPort(worker.address)
    assert path.read_text() == "a file"


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6")
@pytest.mark.parametrize(
    ("listen", "reached"),
    [
        ("0.0.0.0", {"127.0.0.1", "127.0.0.2", "[::1]"}),
        ("[::]", {"127.0.0.1", "127.0.0.2", "[::1]"}),
        ("localhost", {"127.0.0.1", "[::1]"}),
        ("127.0.0.1", {"127.0.0.1"}),
        ("[::1]", {"[::1]"}),
    ],
)
def test_addresses_mean_what_they_do_to_grpc(listen, reached):
    with LinkPort(f"{listen}:0") as port:
        host, _, number = port.address.rpartition(":")
        assert host == listen
        answered = set()
        for each in "127.0.0.1", "127.0.0.2", "[::1]":
            with suppress(Broken):
                port.dial(f"{each}:{number}")
                answered.add(each)
        assert answered == reached


def test_idle_strangers_give_way_and_push_out_no_link(monkeypatch):
    monkeypatch.setattr(worker_port, "MAX_STRANGERS", 4)
    monkeypatch.setattr(worker_port, "HANDSHAKE_SECONDS", 300)
    with LinkPort() as port:
        near, far = port.pair()
        strangers = [idle(port, port.address, said) for said in (b"", MAGIC) * 6]
        for stranger in strangers[:-4]:
            wait_for_end(stranger)
        port.dial()
        near.send(Frame(b"still here"))
        assert far.receive().header == b"still here"


def test_grpc_connections_are_strangers_until_a_call_has_the_token(serve_worker):
    worker = serve_worker(limit=("worker_port", "MAX_STRANGERS", 4))
    with ExitStack() as stack:
        known, unknown = (
            stack.enter_context(
                grpc.insecure_channel(worker.address, [("grpc.use_local_subchannel_pool", 1)])
            )
            for _ in range(2)
        )
        calls = watch(known), watch(unknown)
        survey(known)
        strangers = [idle(stack, worker.address, HTTP2) for _ in range(8)]
        wait_for_end(strangers[3])
        assert calls[1].code() == grpc.StatusCode.UNAVAILABLE
        assert serving(worker.address) and calls[0].is_active()


def test_a_handshake_has_a_deadline(monkeypatch):
    monkeypatch.setattr(worker_port, "HANDSHAKE_SECONDS", 0.2)
    with LinkPort() as port:
        for stranger in [idle(port, port.address, said) for said in (b"", MAGIC)]:
            wait_for_end(stranger)


def test_an_idle_connection_to_grpc_is_ended(serve_worker):
    worker = serve_worker(limit=("worker_port", "IDLE_SECONDS", 0.3))
    with ExitStack() as stack:
        wait_for_end(idle(stack, worker.address, HTTP2))


def test_connections_past_the_limit_are_closed_until_one_ends(monkeypatch):
    def dials():
        with suppress(Broken):
            return port.dial()

    monkeypatch.setattr(worker_port, "MAX_CONNECTIONS", 4)
    with LinkPort(accept=lambda _: lambda link: link.receive()) as port:
        links = [port.dial() for _ in range(4)]
        assert not dials()
        links[0].close()
        eventually(dials)
