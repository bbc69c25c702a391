import socket
import subprocess
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import trustme
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from stageline.client import Client, ConfigError, PipelineStopped, StagelineError
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.credentials import read_token
from tests.support.models import lookup_config
from tests.support.observe import with_only_loopback
from tests.support.serving import COMMAND, code, serving, stageline, write_config


@pytest.fixture
def files(tmp_path):
    """A token, and certificates of two authorities."""
    ours, other = trustme.CA(), trustme.CA()
    contents = {"token": b"\xef\xbb\xbfs3cret\r\n"}
    contents |= {"ca": ours.cert_pem.bytes(), "other_ca": other.cert_pem.bytes()}
    for name, authority in ("server", ours), ("client", ours), ("stranger", other):
        issued = authority.issue_cert("127.0.0.1")
        contents[name] = issued.cert_chain_pems[0].bytes().replace(b"\n", b"\r\n")
        contents[f"{name}_key"] = b"\xef\xbb\xbf" + issued.private_key_pem.bytes()
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    return SimpleNamespace(**{name: str(tmp_path / name) for name in contents})


def test_every_call_but_health_needs_the_token(serve, files, tmp_path):
    settings = {"token_file": files.token, "anonymous": True}  # which takes no check away
    server = serve(lookup_config(tmp_path, server=settings))
    assert serving(server.address)
    services = pb.DESCRIPTOR.services_by_name, reflection_pb2.DESCRIPTOR.services_by_name
    methods = [method for own in services for each in own.values() for method in each.methods]
    assert len(methods) == 14
    with grpc.insecure_channel(server.address) as channel:
        for method in methods:
            call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
            for given in (
                None,
                "Bearer s3cre",
                "Bearer s3crets",
                "Bearer ",
                "Basic s3cret",
                "s3cret",
            ):
                metadata = [("authorization", given)] if given else []
                assert code(call, iter([b""]), metadata=metadata) == "UNAUTHENTICATED"
        reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        assert code(reflect, iter([]), metadata=[("authorization", "bearer s3cret")]) == "OK"

    with pytest.raises(StagelineError, match="a token is needed"):
        server.client().infer({"i": [1]})
    with pytest.raises(StagelineError, match="the token is wrong"):
        list(server.client(token="guess").stream([{"i": [1]}]))
    client = server.client(token="s3cret\n")
    client.set_input("i", [1])
    client.run()
    assert client.get_output()[0] == next(client.stream([{"i": [1]}]))[0] == 20
    assert "s3cret" not in server.log.read_text()


def test_tls_proves_the_server(serve, files, tmp_path):
    tls = {"cert": files.server, "key": files.server_key}
    server = serve(lookup_config(tmp_path, server={"tls": tls}))
    assert server.client(ca=files.ca).infer({"i": [1]})[0] == 20
    for wrong in {}, {"ca": files.other_ca}:
        with pytest.raises(PipelineStopped, match="certificates"):
            server.client(**wrong).describe()


def test_client_certificates_prove_the_client(serve, files, tmp_path):
    tls = {"cert": files.server, "key": files.server_key, "client_ca": files.ca}
    server = serve(lookup_config(tmp_path, server={"tls": tls, "token_file": files.token}))
    for wrong in {}, {"cert": files.stranger, "key": files.stranger_key}:
        with pytest.raises(PipelineStopped, match="certificates"):
            server.client(token="s3cret", ca=files.ca, **wrong).describe()
    assert server.probe("/ready") == 200

    np.save(tmp_path / "one.npy", [1])
    flags = "--token-file", files.token, "--ca", files.ca
    flags += "--cert", files.client, "--key", files.client_key
    done = stageline(
        "run", f"grpc://{server.address}", tmp_path / "one.npy", "-o", tmp_path, *flags
    )
    assert done.returncode == 0, done.stderr
    assert np.load(tmp_path / "one.npz")["y"] == 20


def test_credentials_that_cannot_work_are_refused_by_cause(files, tmp_path):
    for given, message in [
        ({"token": ""}, "one word"),
        ({"token": "two words"}, "one word"),
        ({"ca": tmp_path / "absent"}, "cannot read .*absent"),
        ({"ca": files.server_key}, "holds no certificate"),
        ({"cert": files.client}, "both `cert` and `key`"),
        ({"cert": files.client, "key": files.server_key}, "is not the private key of"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Client("127.0.0.1:0", **given)
    (tmp_path / "token").write_text("s3cret", "utf-16")
    with pytest.raises(ConfigError, match="not UTF-8"):
        read_token(files.token)


def test_beyond_loopback_nothing_is_loaded_until_callers_are_checked(files, tmp_path):
    """The model is absent, so a server that gets past the check says that instead."""
    tls = {"cert": files.server, "key": files.server_key}
    everywhere = {"listen": "0.0.0.0:0"}
    for settings, flags, refused in [
        (everywhere, [], True),
        ({"tls": tls}, ["--listen", "[::]:0"], True),
        (everywhere, ["--listen", f"unix:{tmp_path}/socket"], False),
        ({}, ["--listen", "0.0.0.0:0", "--token-file", files.token], False),
        (everywhere | {"tls": tls | {"client_ca": files.ca}}, [], False),
        (everywhere | {"anonymous": True}, [], False),
    ]:
        config = write_config(tmp_path, {"model": "absent.onnx", "server": settings})
        command = [*with_only_loopback(), *COMMAND, "serve", config, *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 2
        assert ("`server.anonymous: true`" if refused else "absent.onnx") in done.stderr


def test_a_proxy_is_used_for_other_machines_only(serve, serve_worker, tmp_path, monkeypatch):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # it does not listen, so whatever goes there fails
        address = f"127.0.0.1:{proxy.getsockname()[1]}"
        monkeypatch.setenv("grpc_proxy", f"http://{address}")
        monkeypatch.setenv("no_grpc_proxy", "nothing.invalid")
        server = serve(serve_worker().hosting(lookup_config(tmp_path), 1))
        port = server.address.rpartition(":")[2]
        for host in "127.0.0.1", "localhost", "0.0.0.0", "dns:///127.0.0.1", "[::ffff:127.0.0.1]":
            with Client(f"{host}:{port}") as client:
                assert client.infer({"i": [1]})[0] == 20
        with Client("localhost.invalid:1") as client, pytest.raises(PipelineStopped, match=address):
            client.describe()


def test_no_result_holds_anything_of_an_earlier_request(serve, model):
    """Each of these outputs is larger than what its operator has to compute."""
    path = model(
        """g (float[N,K] x, int64[4] pads) => (a, b, c) {
        t = Transpose(x) a = MatMul(t, x) b = Pad(x, pads) c = NonZero(x) }"""
    )
    server = serve({"model": str(path), "stages": [{"until": "t"}, {}]})
    owner, other = server.client(), server.client()
    for _ in range(3):
        owner.infer({"x": np.full((64, 64), 7.0), "pads": [0, 0, 0, 0]})
        for rows in 0, 1:
            result = other.infer({"x": np.zeros((rows, 64)), "pads": [0, 0, 64 - rows, 0]})
            assert [each.shape for each in result] == [(64, 64), (64, 64), (2, 0)]
            assert not any(each.any() for each in result)
