"""The KServe protocol, through NVIDIA's own client."""

import asyncio
import queue
import subprocess
import sys
from contextlib import closing

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from google.protobuf import descriptor_pool
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from stageline.common.arrays import DTYPES
from stageline.proto import kserve
from tests.support.models import write
from tests.support.observe import paused, pids
from tests.support.serving import Server, code

TOKEN = {"authorization": "Bearer secret"}
MODEL = """g (int64[N] i, string[M] text) => (int64[N] next, string[M] same, float[N] y)
    <int64 one = {1}> { next = Add(i, one) same = Identity(text) y = Gather(table, next) }"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kserve")
    (folder / "token").write_text("secret")
    path = write(folder / "lookup.onnx", MODEL, table=np.arange(100, dtype=np.float32) * 10)
    config = {"model": str(path), "stages": [{"until": "next"}, {}]}
    with closing(Server(folder, config | {"server": {"token_file": "token"}})) as started:
        yield started.ready()


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


def inputs(i, text=("día", "")):
    arrays = {"i": np.array(i, np.int64), "text": np.array([t.encode() for t in text], object)}
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]


def test_it_answers_what_clients_and_perf_analyzer_ask_first(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("lookup", "1", TOKEN) and not client.is_model_ready("x", "", TOKEN)
    assert "statistics" in client.get_server_metadata(TOKEN).extensions
    metadata = client.get_model_metadata("lookup", headers=TOKEN)
    described = [(x.name, x.datatype, x.shape) for x in metadata.inputs]
    assert described == [("i", "INT64", [-1]), ("text", "BYTES", [-1])]
    config = client.get_model_config("lookup", headers=TOKEN, as_json=True)["config"]
    assert config["input"][1] == {"name": "text", "data_type": "TYPE_STRING", "dims": ["-1"]}
    assert "max_batch_size" not in config and config["platform"] != "ensemble"

    before = client.get_inference_statistics("lookup", headers=TOKEN).model_stats[0]
    client.infer("lookup", inputs([1]), headers=TOKEN)
    after = client.get_inference_statistics(headers=TOKEN).model_stats[0]
    assert after.inference_count == before.inference_count + 1
    assert after.inference_stats.compute_infer.ns > before.inference_stats.compute_infer.ns


@pytest.mark.parametrize("asked", [[], ["next"], ["y", "same"]])
def test_it_sends_exactly_the_outputs_asked_for(client, asked):
    outputs = list(map(triton.InferRequestedOutput, asked))
    result = client.infer("lookup", inputs([1, 2]), outputs=outputs, request_id="a", headers=TOKEN)
    right = {"next": [2, 3], "same": ["día".encode(), b""], "y": [20, 30]}
    names = [output.name for output in result.get_response().outputs]
    assert names == (asked or list(right)) and result.get_response().id == "a"
    assert all(result.as_numpy(name).tolist() == right[name] for name in names)


def test_empty_tensors_keep_their_place(client):
    result = client.infer("lookup", inputs([], ["a"]), headers=TOKEN)
    assert result.as_numpy("y").shape == (0,) and result.as_numpy("same").tolist() == [b"a"]


def test_a_scalar_input_has_one_dimension_as_in_triton(serve, model):
    path = model(
        """g (float[N] x, float gain) => (float[N] y, float sum)
        { y = Mul(x, gain) sum = ReduceSum<keepdims=0>(y) }"""
    )

    def request(gain):
        arrays = {"x": np.float32([2]), "gain": np.array(gain, np.float32)}
        return [
            triton.InferInput(name, a.shape, "FP32").set_data_from_numpy(a)
            for name, a in arrays.items()
        ]

    with triton.InferenceServerClient(serve({"model": str(path)}).address) as client:
        metadata = client.get_model_metadata("model")
        config = client.get_model_config("model").config
        assert [x.shape for x in (*metadata.inputs, *metadata.outputs)] == [[-1], [1], [-1], []]
        assert [x.dims for x in (*config.input, *config.output)] == [[-1], [1], [-1], []]
        answers = queue.SimpleQueue()
        client.start_stream(lambda result, error: answers.put(result or error))
        for gain in [3], 3:
            client.async_stream_infer("model", request(gain))
            for result in client.infer("model", request(gain)), answers.get(timeout=30):
                assert (result.as_numpy("y").tolist(), result.as_numpy("sum").tolist()) == ([6], 6)
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*'gain'"):
            client.infer("model", request([3, 4]))


def test_failures_have_the_statuses_that_clients_expect(server, client):
    unknown = [triton.InferRequestedOutput("z")]
    top = [triton.InferRequestedOutput("y", class_count=1)]
    for status, changes in [
        ("NOT_FOUND", {"model_name": "other"}),
        ("NOT_FOUND", {"model_version": "2"}),
        ("UNAUTHENTICATED", {"headers": None}),
        ("INVALID_ARGUMENT", {"inputs": inputs([1])[:1]}),
        ("INVALID_ARGUMENT", {"inputs": inputs([[1]])}),
        ("INVALID_ARGUMENT", {"outputs": unknown}),
        ("INVALID_ARGUMENT", {"outputs": top}),
        ("INTERNAL", {"inputs": inputs([500])}),
    ]:
        call = {"model_name": "lookup", "inputs": inputs([1]), "headers": TOKEN} | changes
        with pytest.raises(InferenceServerException, match=status):
            client.infer(**call)
    with (
        paused(pids(server.client(token="secret"))[0]),
        pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"),
    ):
        client.infer("lookup", inputs([1]), timeout=20_000, headers=TOKEN)


def test_contents_are_typed_or_raw_but_not_both(server):
    def request(raw=(), **contents):
        message = service_pb2.ModelInferRequest(model_name="lookup", raw_input_contents=raw)
        message.inputs.add(name="i", datatype="INT64", shape=[2], contents=contents or None)
        message.inputs.add(name="text", datatype="BYTES", shape=[0])
        return message

    with grpc.insecure_channel(server.address) as channel:
        call, metadata = (
            service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer,
            TOKEN.items(),
        )
        typed = call(request(int64_contents=[1, 2]), metadata=tuple(metadata))
        assert triton.InferResult(typed).as_numpy("y").tolist() == [20, 30]
        for bad in (
            request(int64_contents=[1]),
            request(int_contents=[1, 2]),
            request([bytes(15), b""]),
            request([bytes(16)]),
            request([bytes(16), b""], int64_contents=[1, 2]),
        ):
            assert code(call, bad, metadata=tuple(metadata)) == "INVALID_ARGUMENT"


def test_a_stream_reports_a_failure_and_goes_on(client):
    answers = queue.SimpleQueue()
    client.start_stream(lambda result, error: answers.put(result or error), headers=TOKEN)
    for n, (name, i) in enumerate([("lookup", 1), ("lookup", 500), ("other", 1), ("lookup", 3)]):
        client.async_stream_infer(name, inputs([i]), request_id=str(n))
    first, failed, unknown, last = (answers.get(timeout=30) for _ in range(4))
    client.stop_stream()
    assert (first.as_numpy("y"), last.as_numpy("y"), last.get_response().id) == (20, 40, "3")
    assert "stage 'stage1'" in str(failed) and "unknown model 'other'" in str(unknown)


def test_the_asyncio_client(server):
    async def requests():
        for i in range(5):
            yield {"model_name": "lookup", "inputs": inputs([i])}

    async def main():
        async with triton_aio.InferenceServerClient(server.address) as client:
            calls = (client.infer("lookup", inputs([i]), headers=TOKEN) for i in range(5))
            streamed = [each async for each, _ in client.stream_infer(requests(), headers=TOKEN)]
            return [*await asyncio.gather(*calls), *streamed]

    assert [each.as_numpy("y") for each in asyncio.run(main())] == [10, 20, 30, 40, 50] * 2


def test_every_field_and_type_is_the_same_as_in_tritons_protocol():
    def same(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type) == (other.number, other.type), field.full_name
            assert field.is_repeated == other.is_repeated, field.full_name
            if field.message_type:
                same(field.message_type, other.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert other.enum_type.values_by_name[value.name].number == value.number

    service = descriptor_pool.Default().FindServiceByName(kserve.SERVICE.full_name)
    for method in kserve.SERVICE.methods:
        same(method.input_type, service.methods_by_name[method.name].input_type)
        same(method.output_type, service.methods_by_name[method.name].output_type)
    assert all(kserve.DATATYPES[dtype] == np_to_triton_dtype(dtype) for dtype in DTYPES.values())


@pytest.mark.parametrize("order", [1, -1])
def test_it_imports_beside_the_client_in_either_order(order):
    modules = ["tritonclient.grpc", "stageline.proto.kserve, stageline.client"][::order]
    subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"], check=True)
