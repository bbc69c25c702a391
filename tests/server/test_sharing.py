"""Requests and answers that share a stream's messages."""

import grpc
import numpy as np
import pytest

from stageline.proto import pipeline_pb2 as pb
from stageline.proto.pipeline_pb2_grpc import PipelineStub
from tests.support.serving import code, tensor


@pytest.fixture
def stub(default_server):
    with grpc.insecure_channel(default_server.address) as channel:
        yield PipelineStub(channel)


def value(answer):
    if answer.HasField("error"):
        return pb.Error.Kind.Name(answer.error.kind)
    return np.frombuffer(answer.result.outputs[0].data, np.float32)[0]


def test_answers_share_messages_only_with_a_client_that_does_and_stay_in_order(stub):
    requests = [[tensor(i)] for i in range(500)]
    right = [10 * (i + 1) for i in range(500)]
    requests[7], right[7], requests[9], right[9] = [], "INPUT", [tensor(5000)], "STAGE"

    plain = list(stub.Stream(pb.StreamRequest(inputs=each) for each in requests))
    assert list(map(value, plain)) == right
    message = pb.StreamRequest(shared=[pb.Inputs(inputs=each) for each in requests])
    responses = list(stub.Stream(iter([message])))
    assert [value(each) for response in responses for each in response.shared] == right
    assert len(responses) < len(right)

    both = pb.StreamRequest(inputs=[tensor(1)], shared=message.shared)
    assert stub.Describe(pb.DescribeRequest()).max_shared < 2 * 8 * 5000
    too_large = pb.StreamRequest(shared=[pb.Inputs(inputs=[tensor(1, 5000)])] * 2)
    assert {code(stub.Stream, iter([each])) for each in (both, too_large)} == {"INVALID_ARGUMENT"}
