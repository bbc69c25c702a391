"""Large tensors, whose data follows their message in pieces."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import pytest

from stageline.client import Client, InputError, PipelineStopped, Result
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.pieces import PIECE_BYTES
from stageline.proto.pipeline_pb2_grpc import PipelineStub
from tests.support.observe import counted, eventually
from tests.support.serving import Relay, code, tensor

COUNT = PIECE_BYTES // 2 + 1  # so that the result has three pieces
DATA = tensor(1, COUNT).data
HEAD = {"inputs": [pb.Tensor(name="i", dtype=pb.INT64, shape=[COUNT], piecewise_bytes=len(DATA))]}
RIGHT = np.full(COUNT, 20, "<f4").tobytes()


@pytest.fixture
def stub(default_server):
    with grpc.insecure_channel(default_server.address) as channel:
        yield PipelineStub(channel)


def test_large_and_small_requests_keep_their_order_and_the_values_that_they_had(default_server):
    client, reused = default_server.client(), np.empty(COUNT, np.int64)
    sizes = [COUNT, 1, 1, COUNT, COUNT, 1, COUNT]

    def source():
        for i, size in enumerate(sizes):
            reused[:] = np.arange(i, i + COUNT) % 900
            yield {"i": reused[:size]}

    for results in list(client.stream(source())), list(map(client.infer, source())):
        for i, (size, (y,)) in enumerate(zip(sizes, results, strict=True)):
            np.testing.assert_array_equal(y, np.arange(i, i + size) % 900 * 10 + 10)
            assert y.flags.writeable and y.flags.aligned


def test_a_stream_sends_pieces_only_to_a_client_that_takes_them(stub):
    def answers(**fields):
        pieces = [pb.StreamRequest(piece=each) for each in (DATA[:5], DATA[5:])]
        return list(stub.Stream(iter([pb.StreamRequest(**HEAD, **fields), *pieces])))

    (whole,) = answers()
    assert whole.result.outputs[0].data == RIGHT
    head, *pieces = answers(takes_pieces=True)
    assert head.result.outputs[0].piecewise_bytes == len(RIGHT)
    assert len(pieces) == 3 and b"".join(each.piece for each in pieces) == RIGHT


@pytest.mark.parametrize(
    "following",
    [[], [{"piece": DATA[1:]}], [{"piece": DATA + b"1"}], [HEAD], [{"piece": DATA, "follows": 1}]],
    ids=["none", "short", "long", "request", "mixed"],
)
def test_pieces_that_do_not_fit_end_the_call(stub, following):
    messages = [pb.InferRequest(**each) for each in (HEAD, *following)]
    with pytest.raises(grpc.RpcError, match="must have a `piece`") as failure:
        list(stub.InferEach(iter(messages)))
    assert failure.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_a_piece_too_many_ends_the_call_and_is_not_answered_as_a_request(stub):
    for call, kind in (stub.InferEach, pb.InferRequest), (stub.Stream, pb.StreamRequest):
        small = kind(inputs=[tensor(1)])
        answers = call(iter([small, kind(piece=DATA), small]))
        next(answers)
        with pytest.raises(grpc.RpcError, match="no tensor lacks"):
            next(answers)


def test_a_server_that_knows_no_pieces_is_sent_none(default_server, monkeypatch):
    client, limits = default_server.client(), pb.Description(max_message=1 << 30)
    monkeypatch.setattr(client._servers.preferred, "call", lambda _: limits)
    monkeypatch.setattr("stageline.proto.writer.cut", lambda _: pytest.fail("a tensor was cut"))
    ((y,),) = client.stream([{"i": np.ones(COUNT, np.int64)}])
    assert y.tobytes() == RIGHT


def test_a_result_whose_pieces_are_lost_fails_and_does_not_run_again(default_server):
    def done():
        return counted(default_server, "ok")

    before = done()
    with closing(Relay(default_server.address)) as relay, Client(relay.address) as client:
        relay.stall_after = PIECE_BYTES
        with ThreadPoolExecutor(1) as other:
            result = other.submit(client.infer, {"i": np.ones(COUNT, np.int64)})
            eventually(lambda: relay.stall_after < 0)
            client.close()
            with pytest.raises(PipelineStopped):
                result.result(30)
        relay.flowing.set()
    assert done() == before + 1


def test_a_large_request_of_the_wrong_type_fails_alone_in_a_stream(default_server):
    items = [{"i": np.ones(COUNT, kind)} for kind in (np.float64, np.int64)]
    answers = default_server.client().stream(items, return_errors=True)
    assert list(map(type, answers)) == [InputError, Result]


@pytest.mark.parametrize("sizes", [[2**64 - 1], [200 << 20] * 2])
def test_the_limit_on_a_message_applies_to_its_pieces_before_they_come(stub, sizes):
    inputs = [pb.Tensor(piecewise_bytes=each) for each in sizes]
    assert code(stub.InferEach, iter([pb.InferRequest(inputs=inputs)])) == "RESOURCE_EXHAUSTED"
    assert code(stub.Stream, iter([pb.StreamRequest(inputs=inputs)])) == "RESOURCE_EXHAUSTED"
