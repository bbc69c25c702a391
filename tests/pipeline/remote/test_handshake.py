"""How a link begins: the token, TLS, refusals and proxies."""

import socket
import threading
from contextlib import contextmanager, nullcontext, suppress

import pytest
import trustme

from stageline.pipeline.config.values import parse_tcp_address
from stageline.pipeline.remote import handshake
from stageline.pipeline.remote.frames import MAX_HEADER, Frame
from stageline.pipeline.remote.link import Broken
from stageline.pipeline.remote.proxy import proxy_for
from tests.support.links import TOKEN, LinkPort, certify

HELLO = 43  # bytes


@pytest.fixture(params=["plain", "tls"])
def port(request, tmp_path):
    names = "127.0.0.1", "worker.invalid"
    with LinkPort(tls=request.param == "tls" and certify(tmp_path, *names)) as port:
        yield port


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in "grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)


@contextmanager
def answering(handle):
    """The address of a server that gives its one connection to `handle`."""

    def serve():
        with suppress(OSError), listener.accept()[0] as sock:
            handle(sock)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def connect(port):
    return socket.create_connection(port.address.split(":"), 10)


def relay(sock, port, change=lambda data: data):
    """`change` sees what goes to the worker."""

    def copy(source, target, change):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(change(data))

    with connect(port) as worker:
        threading.Thread(target=copy, args=(worker, sock, bytes), daemon=True).start()
        copy(sock, worker, change)


def test_the_greeting_arrives_and_the_link_has_its_peers_name(port):
    greeting = bytes(range(256)) * (MAX_HEADER // 256)
    port.dial(greeting=greeting)
    assert port.greetings == [greeting]
    assert port.accepted.get(timeout=10).name.startswith("the link from 127.0.0.1:")


def test_a_wrong_token_is_named(port):
    with pytest.raises(Broken, match=r"^a to b: .*refuses the token.*`workers\.token_file`"):
        port.dial(token="guess")
    assert not port.greetings


@pytest.mark.parametrize("kind", [Broken, ValueError])
def test_the_dialler_learns_why_it_is_refused(kind):
    def refuse(greeting):
        raise kind(f"there is no stage {greeting.decode()}")

    with (
        LinkPort(accept=refuse) as port,
        pytest.raises(Broken, match="a to b: there is no stage 7"),
    ):
        port.dial(greeting=b"7")


def test_frames_may_follow_the_handshake_at_once(tmp_path):
    def speak(link):
        link.send(Frame(b"first"))

    with LinkPort(tls=certify(tmp_path, "127.0.0.1"), accept=lambda _: speak) as port:
        for _ in range(10):
            link = port.dial()
            assert link.receive().header == b"first"
            with pytest.raises(Broken, match="the other end closed it"):
                link.receive()


def test_the_token_never_travels_and_a_recording_opens_no_link():
    seen = bytearray()
    with LinkPort() as port:
        with answering(lambda sock: relay(sock, port, lambda d: seen.extend(d) or d)) as address:
            port.dial(address, greeting=b"stage 7")
        assert b"stage 7" in seen and TOKEN.encode() not in seen
        with connect(port) as sock:
            sock.sendall(seen[: HELLO + 36])
            assert sock.makefile("rb").read()[HELLO:] == bytes(4)  # and no proof of its own
        assert port.greetings == [b"stage 7"]


def test_a_changed_greeting_is_refused():
    with (
        LinkPort() as port,
        answering(lambda s: relay(s, port, lambda d: d.replace(b"stage 7", b"stage 8"))) as address,
        pytest.raises(Broken, match="the greeting is damaged"),
    ):
        port.dial(address, greeting=b"stage 7")


def test_an_end_without_the_token_gets_no_greeting():
    seen, ended = bytearray(), threading.Event()

    def echo(sock):
        while data := sock.recv(1 << 16):
            seen.extend(data)
            sock.sendall(data)
        ended.set()

    with answering(echo) as address, pytest.raises(Broken, match="does not have the token"):
        handshake.dial(address, TOKEN, None, b"stage 7", "a to b", 10)
    assert ended.wait(10) and len(seen) == HELLO + 36


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (lambda hello: b"HTTP/1.1 400 Bad Request\r\n\r\n", "something else"),
        (lambda hello: hello[:8] + b"\xff" + hello[9:], "another version"),
        (lambda hello: hello + b"\xff" * 4, "4,294,967,295 bytes is over"),
        (lambda hello: hello[:20], r"no answer came in 0\.5 s"),
    ],
)
def test_what_is_no_worker_is_named(reply, problem):
    def handle(sock):
        sock.sendall(reply(sock.recv(HELLO)))
        sock.makefile("rb").read()

    with answering(handle) as address, pytest.raises(Broken, match=f"^a to b: .*{problem}"):
        handshake.dial(address, TOKEN, None, b"", "a to b", 0.5 if "no answer" in problem else 30)


def test_an_address_where_nobody_listens_is_named(tmp_path):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        for address, problem in (
            (f"127.0.0.1:{bound.getsockname()[1]}", "Connection refused"),
            (f"unix:{tmp_path}/none", "No such file"),
            ("no address", "is not HOST:PORT"),
        ):
            with pytest.raises(Broken, match=f"^a to b: .*{problem}"):
                handshake.dial(address, TOKEN, None, b"", "a to b", 10)


def test_tls_at_one_end_only_is_refused(port):
    with pytest.raises(Broken, match="has TLS; set" if port.ca else "has no TLS; give it --cert"):
        port.dial(ca=None if port.ca else trustme.CA().cert_pem.bytes())
    assert not port.greetings


@pytest.mark.parametrize(
    ("name", "common_name", "valid"),
    [
        ("localhost", None, {"localhost"}),
        ("127.0.0.1", None, {"127.0.0.1"}),
        ("127.0.0.2", "localhost", {"localhost"}),
        ("127.0.0.2", "127.0.0.1", {"127.0.0.1"}),
        ("other.invalid", "localhost", set()),
        ("other.invalid", "127.0.0.1", set()),
    ],
)
def test_the_certificates_name_is_checked_as_grpc_does(tmp_path, name, common_name, valid):
    with LinkPort(tls=certify(tmp_path, name, common_name=common_name)) as port:
        for host in "localhost", "127.0.0.1":
            refused = pytest.raises(Broken, match=f"`workers.ca`: .*not valid for '?{host}")
            with nullcontext() if host in valid else refused:
                port.dial(port.address.replace("127.0.0.1", host))
        assert len(port.greetings) == len(valid)


def test_the_certificate_needs_the_right_authority(tmp_path):
    with LinkPort(tls=certify(tmp_path, "127.0.0.1")) as port:
        with pytest.raises(Broken, match=r"`workers\.ca`: unable to get local issuer"):
            port.dial(ca=trustme.CA().cert_pem.bytes())
        port.dial(ca="# Autorité\n".encode() + port.ca)
        assert len(port.greetings) == 1


def test_another_machine_is_reached_through_the_proxy(port, monkeypatch):
    requests = []

    def tunnel(sock):
        requests.append(sock.recv(1 << 16).decode())
        sock.sendall(b"HTTP/1.1 200 Connection established\r\nVia: test\r\n\r\n")
        relay(sock, port)

    with answering(tunnel) as proxy:
        monkeypatch.setenv("https_proxy", f"http://me:p%40ss@{proxy}")
        near, far = port.pair("worker.invalid:7070")
    near.send(Frame(b"through"))
    assert far.receive().header == b"through"
    assert requests[0].startswith("CONNECT worker.invalid:7070 HTTP/1.1\r\n")
    assert "Proxy-Authorization: Basic bWU6cEBzcw==\r\n" in requests[0]
    port.dial()  # the proxy is gone, and loopback needs none


def test_a_proxy_that_refuses_is_named_without_its_password(monkeypatch):
    def refuse(sock):
        sock.recv(1 << 16)
        sock.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")

    with answering(refuse) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://me:secret@{proxy}")
        with pytest.raises(Broken, match=f"^a to b: the proxy at {proxy} failed: .*403 Forbidden"):
            handshake.dial("worker.invalid:7070", TOKEN, None, b"", "a to b", 10)


@pytest.mark.parametrize(
    ("host", "variables", "expected"),
    [
        ("a.invalid", {}, "last"),
        ("a.invalid", {"https_proxy": "http://second"}, "second"),
        ("a.invalid", {"https_proxy": "http://second", "grpc_proxy": "http://first"}, "first"),
        ("a.invalid", {"https_proxy": "socks5://second"}, None),
        ("a.invalid", {"no_proxy": "other, .INVALID"}, None),
        ("a.invalid", {"no_proxy": ".invalid", "no_grpc_proxy": "other"}, "last"),
        ("192.0.2.7", {"no_proxy": "192.0.2.0/24"}, None),
        ("192.0.2.7", {"no_proxy": "192.0.2.8/29"}, "last"),
        ("[::1]", {}, None),
        ("localhost", {}, None),
    ],
)
def test_the_proxy_is_chosen_as_grpc_does(monkeypatch, host, variables, expected):
    for name, value in ({"http_proxy": "http://last"} | variables).items():
        monkeypatch.setenv(name, value)
    proxy = proxy_for(parse_tcp_address(f"{host}:7070"))
    assert (proxy and proxy.hostname) == expected
