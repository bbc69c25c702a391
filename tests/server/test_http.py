"""Plain JSON and KServe over HTTP, with curl, NVIDIA's client and raw sockets."""

import gzip
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
import tritonclient.http as triton
from openapi_spec_validator import validate
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from stageline.common.arrays import DTYPES, STRING
from tests.server.test_security import files  # noqa: F401
from tests.server.test_sequences import configured as digits
from tests.support.models import lookup_config, write
from tests.support.observe import counted, eventually, metric, paused, pids
from tests.support.serving import HTTP, Server, stageline, with_limit, write_config

ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}
NAMES = [dtype.name for dtype in DTYPES.values()]


def echo_config(folder):
    ends = (", ".join(f"{ONNX_NAMES.get(n, n)}[A{n},B{n}] {end}{n}" for n in NAMES) for end in "xy")
    body = " ".join(f"y{name} = Identity(x{name})" for name in NAMES)
    model = write(folder / "echo.onnx", "g ({}) => ({})".format(*ends) + f"{{ {body} }}")
    return {"name": "any/type é", "model": str(model)}


def extremes(dtype):
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, 1], [np.iinfo(dtype).max, 0]], dtype)
    if dtype.kind == "f":
        return np.array([[np.nan, np.inf, -np.inf], [0.1, np.finfo(dtype).max, -0.0]], dtype)
    return np.array([["día", ""], ['"\n', "NaN"]] if dtype == STRING else [[True, False]], dtype)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    first = lookup_config(folder, server=HTTP | {"max_message": "8MiB"})
    command = with_limit("http.gate", "PATIENCE", 2)
    with closing(Server(folder, [first, echo_config(folder), digits(folder)], command)) as started:
        yield started.ready()


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as connected:
        yield connected


def curl(*arguments):
    command = ["curl", "--silent", "--noproxy", "*", "--write-out", "\n%{http_code}", *arguments]
    body, _, status = subprocess.run(command, capture_output=True, text=True).stdout.rpartition(
        "\n"
    )
    return int(status), body and json.loads(body)


def tensors(arrays, binary=True):
    return [
        triton.InferInput(n, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a, binary)
        for n, a in arrays.items()
    ]


def opened(server, data=b""):
    host, port = server.url.removeprefix("http://").split(":")
    connection = socket.create_connection((host, port), timeout=30)
    connection.sendall(data)
    return connection


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def test_curl_calls_by_input_name(server, tmp_path):
    url = f"{server.url}/infer/lookup"
    assert curl(url, "--json", '{"i": [1, 2]}') == (200, {"y": [20, 30]})
    (tmp_path / "large").write_text("\ufeff" + json.dumps({"i": [1] * 500_000}) + "\r\n")
    assert curl(url, "--json", f"@{tmp_path}/large") == (200, {"y": [20] * 500_000})
    status, body = curl(url, "-d", '{"i": [1]}')
    assert status == 415 and "--json" in body["error"]


def test_plain_json_keeps_every_value_of_every_type(server):
    arrays = {dtype.name: extremes(dtype) for dtype in DTYPES.values()}
    request = {f"x{name}": array.tolist() for name, array in arrays.items()}
    status, first = server.http("/infer/any%2Ftype%20%C3%A9", request)
    assert status == 200 and first["yfloat32"][0] == ["NaN", "Infinity", "-Infinity"]
    back = {f"x{name[1:]}": value for name, value in first.items()}
    assert server.http("/infer/any/type%20%C3%A9", back) == (200, first)
    for name, array in arrays.items():
        np.testing.assert_array_equal(np.array(first[f"y{name}"], array.dtype), array)


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_keeps_every_value_of_every_type(client, binary):
    arrays = {f"x{dtype.name}": extremes(dtype) for dtype in DTYPES.values()}
    half = {"xfloat16": arrays["xfloat16"]}  # which the client cannot write as JSON
    others = {name: array for name, array in arrays.items() if name not in half}
    wanted = [triton.InferRequestedOutput(f"y{name}", binary) for name in NAMES[::-1]]
    inputs = tensors(others, binary) + tensors(half)
    result = client.infer("any/type é", inputs, "1", wanted, request_id="mine")
    assert result.get_response()["id"] == "mine"
    assert [each["name"][1:] for each in result.get_response()["outputs"]] == NAMES[::-1]
    for name, array in arrays.items():
        got = result.as_numpy(f"y{name[1:]}")
        got = np.vectorize(bytes.decode, "O")(got) if binary and array.dtype == STRING else got
        np.testing.assert_array_equal(got, array, strict=True)


def test_tritons_client_finds_what_it_asks_for(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("lookup")
    assert not client.is_model_ready("other") and not client.is_model_ready("lookup", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    spec = {"name": "i", "datatype": "INT64", "shape": [-1]}
    assert client.get_model_metadata("lookup", "1")["inputs"] == [spec]
    assert client.get_model_config("lookup")["max_batch_size"] == 0
    assert [each["state"] for each in client.get_model_repository_index()] == ["READY"] * 3
    assert len(client.get_inference_statistics()["model_stats"]) == 3
    for size in 0, 200_000:
        inputs = tensors({"i": np.ones(size, np.int64)})
        result = client.infer("lookup", inputs, request_compression_algorithm="gzip")
        assert result.as_numpy("y").tolist() == [20] * size
    for model, i, status in ("other", 1, "404"), ("lookup", 5000, "500"), ("digits", 1, "400"):
        with pytest.raises(InferenceServerException) as failure:
            client.infer(model, tensors({"i": np.array([i])}))
        assert failure.value.status() == status


def test_tritons_sequences(client):
    def append(id, digit, **flags):
        inputs = tensors({"i": np.array([digit])})
        return client.infer("digits", inputs, sequence_id=id, **flags).as_numpy("y").item()

    assert (append(7, 1, sequence_start=True), append("b", 2, sequence_start=True)) == (1, 2)
    assert (append(7, 3, sequence_end=True), append("b", 4, sequence_end=True)) == (13, 24)


def kserve(**changes):
    return {"inputs": [{"name": "i", "datatype": "INT64", "shape": [1], "data": [1]} | changes]}


V2 = "/v2/models/lookup/infer"


@pytest.mark.parametrize(
    ("path", "body", "status", "problem"),
    [
        ("/infer/lookup", b'{"i": [1', 400, "not valid JSON"),
        ("/infer/lookup", b"\xff\xff\xff", 400, "not valid JSON"),
        ("/infer/lookup", b"[1]", 400, "object"),
        ("/infer/lookup", b'{"i": [1], "i": [2]}', 400, "twice"),
        pytest.param("/infer/lookup", b'{"i": ' + b"[" * 10**6, 400, "deeply", id="deep"),
        ("/infer/lookup", {"i": [[1], [2, 3]]}, 400, "ragged"),
        ("/infer/lookup", {"i": [[1]]}, 400, "int64[N]"),
        ("/infer/lookup", {"i": [1.5]}, 400, "1.5"),
        ("/infer/lookup", {"i": [2**63]}, 400, "'i'"),
        ("/infer/lookup", {"j": [1]}, 400, "no input 'j'"),
        ("/infer/lookup", {}, 400, "no value for input 'i'"),
        ("/infer/lookup", {"i": [5000]}, 500, "stage 'look'"),
        ("/infer/lookup?timeout=soon", {"i": [1]}, 400, "seconds"),
        ("/infer/lookup?timeout=nan", {"i": [1]}, 400, "seconds"),
        ("/infer/lookpu", {"i": [1]}, 404, "did you mean 'lookup'"),
        ("/infer", {"i": [1]}, 404, "several pipelines"),
        ("/infer/digits", {"i": [1]}, 400, "sequences"),
        ("/infer", None, 405, "POST"),
        ("/nothing", None, 404, "openapi.json"),
        (V2, {"inputs": [1]}, 400, "objects"),
        (V2, kserve(shape=[2]), 400, "`shape`"),
        (V2, kserve(shape=[-1]), 400, "'i'"),
        (V2, kserve(shape=["1"]), 400, "integers"),
        (V2, kserve(shape=[2, 3], data=[[1, 1]] * 3), 400, "[3, 2]"),
        (V2, kserve(datatype="int64"), 400, "not a type"),
        (V2, kserve(parameters={"binary_data_size": 8}), 400, "both"),
        (V2, kserve(parameters={"shared_memory_region": "a"}), 400, "not served"),
        (V2, kserve() | {"outputs": [{"name": "z"}]}, 400, "no output 'z'"),
        (V2, {"inputs": kserve()["inputs"] * 2}, 400, "twice"),
        ("/v2/repository/models/lookup/load", {"parameters": {"config": "{}"}}, 400, "own files"),
    ],
)
def test_a_bad_request_gets_its_status_and_its_cause(server, path, body, status, problem):
    found, reply = server.http(path, body)
    assert found == status and problem in reply["error"]


@pytest.mark.parametrize(
    ("size", "extra", "length"), [(8, 1, 0), (8, -1, 0), (7, 0, 0), (8, 0, 99)]
)
def test_binary_data_must_fill_the_body_exactly(server, size, extra, length):
    request = kserve(parameters={"binary_data_size": size})
    del request["inputs"][0]["data"]
    text = json.dumps(request).encode()
    headers = {"Inference-Header-Content-Length": str(len(text) + length)}
    assert server.http(V2, text + bytes(size + extra), headers)[0] == 400


def test_a_large_request_is_refused_unread_and_also_when_it_is_compressed(server):
    with opened(server, head("/infer/lookup", 9 << 20)) as connection:
        assert b" 413 " in connection.recv(1000)
    small = gzip.compress(b" " * (64 << 20))
    assert server.http("/infer/lookup", small, {"Content-Encoding": "gzip"})[0] == 413
    assert server.http("/infer/lookup", b"no gzip", {"Content-Encoding": "gzip"})[0] == 400


def test_slow_and_malformed_senders_are_sent_away_and_hold_up_nobody(server):
    starts = b"", b"POST /infer HT", head("/infer/lookup", 100) + b"{", b"GET /\0 HTTP/9\r\n\r\n"
    with ExitStack() as stack:
        connections = [stack.enter_context(opened(server, each)) for each in starts]
        assert server.http("/infer/lookup", {"i": [1]})[0] == 200
        assert [each.recv(1000)[9:12] for each in connections] == [b"", b"", b"408", b"400"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.com:8000"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "multipart/form-data"}, 415),
        ({"Host": "localhost:1", "Content-Type": "application/json; charset=utf-8"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_a_web_page_cannot_call(server, headers, status):
    assert server.http("/infer/lookup", {"i": [1]}, headers)[0] == status


def test_a_timeout_or_a_hang_up_cancels_the_request(server):
    def count(name, **labels):
        return metric(server.metrics(), name, pipeline="lookup", **labels)

    before = count("requests_total", status="cancelled")
    with paused(pids(server.client(pipeline="lookup"))[0]):
        assert server.http("/infer/lookup?timeout=0.05", {"i": [1]})[0] == 504
        assert server.http(V2, kserve() | {"parameters": {"timeout": 50_000}})[0] == 504
        with opened(server, head("/infer/lookup", 9) + b'{"i":[1]}'):
            eventually(lambda: count("requests_in_flight") == 1)
        eventually(lambda: count("requests_total", status="cancelled") == before + 3)


def test_the_description_is_valid_and_has_each_pipelines_tensors(server):
    status, description = server.http("/openapi.json")
    validate(description)
    body = description["paths"]["/infer/lookup"]["post"]["requestBody"]["content"]
    schema = body["application/json"]["schema"]["properties"]["i"]
    assert status == 200 and schema["items"] == {"type": "integer"}


def test_the_token_and_the_certificates_are_those_of_grpc(serve, files, tmp_path):  # noqa: F811
    tls = {"cert": files.server, "key": files.server_key, "client_ca": files.ca}
    server = serve(lookup_config(tmp_path, server=HTTP | {"token_file": files.token, "tls": tls}))
    call = f"{server.url}/infer", "--json", '{"i": [1]}', "--cacert", files.ca
    ours = "--cert", files.client, "--key", files.client_key
    token = "--oauth2-bearer", "s3cret"
    assert server.url.startswith("https://") and curl(*call, *ours, *token) == (200, {"y": [20]})
    assert curl(*call, *ours) == (401, {"error": "a token is needed"})
    assert curl(*call, *ours, "--oauth2-bearer", "guess")[0] == 401
    assert curl(*call, *token)[0] == 0
    assert curl(*call, *token, "--cert", files.stranger, "--key", files.stranger_key)[0] == 0
    for path, status in ("/v2/health/ready", 200), ("/v2", 401), ("/openapi.json", 401):
        assert curl(server.url + path, "--cacert", files.ca, *ours)[0] == status


def test_beyond_loopback_it_needs_a_token(tmp_path):
    done = stageline(
        "serve", write_config(tmp_path, lookup_config(tmp_path)), "--http", "0.0.0.0:0"
    )
    assert done.returncode == 2 and "0.0.0.0:0 is beyond loopback" in done.stderr


def test_the_oldest_silent_connection_gives_way(serve, tmp_path):
    command = with_limit("http.port", "MAX_IDLE", 4)
    server = serve(lookup_config(tmp_path, server=HTTP), command=command)
    with ExitStack() as stack:
        first, *_ = [stack.enter_context(opened(server)) for _ in range(8)]
        assert server.http("/infer", {"i": [1]})[0] == 200 and not first.recv(1)


def test_draining_answers_what_was_accepted_and_refuses_the_rest(serve, tmp_path):
    server = serve(lookup_config(tmp_path, server=HTTP))
    with ThreadPoolExecutor() as threads:
        with paused(pids(server.client())[0]):
            accepted = threads.submit(server.http, "/infer", {"i": [1]})
            eventually(lambda: metric(server.metrics(), "requests_in_flight") == 1)
            server.process.terminate()
            eventually(lambda: server.http("/v2/health/ready")[0] == 503)
            assert server.http("/infer", {"i": [1]})[0] == 503
        assert accepted.result() == (200, {"y": [20]})
    assert server.process.wait(30) == 0


def test_a_call_that_the_limits_turn_away_is_counted_on_every_path(serve, tmp_path):
    server = serve(lookup_config(tmp_path, server=HTTP | {"max_buffered": 1000}))
    large = {"i": [1] * 10_000}
    with ThreadPoolExecutor() as threads, paused(pids(server.client())[0]):
        threads.submit(server.http, "/infer", large)
        eventually(lambda: metric(server.metrics(), "requests_in_flight") == 1)
        assert [server.http(path, large)[0] for path in ("/infer", "/infer/lookup")] == [503] * 2
    assert counted(server, "rejected") == 2
