import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from stageline.client import InputError, Result, StageError
from stageline.common.arrays import DTYPES, STRING
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.messages import parse, read_result, read_tensors
from stageline.proto.pieces import PIECE_BYTES
from stageline.proto.writer import MessageWriter


def write_result(result):
    return MessageWriter.of_result(result).join()


shapes = hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
numbers = hnp.arrays(st.sampled_from([t for t in DTYPES.values() if t != STRING]), shapes)
strings = hnp.arrays(STRING, shapes, elements=st.text(max_size=5))


@settings(derandomize=True, deadline=None)
@given(numbers | strings)
def test_an_array_survives_the_wire(array):
    wire = write_result(Result(7, ["y"], [array.T]))
    result = read_result(pb.Result.FromString(wire))
    np.testing.assert_array_equal(result["y"], array.T, strict=True)
    assert result.id == 7 and result[0].flags.writeable


@pytest.mark.parametrize("value", [True, np.float16(3), np.int64(-2), "é" * 1000])
def test_a_large_array_survives_the_wire_in_pieces(value):
    is_text = isinstance(value, str)
    large = np.full(
        (PIECE_BYTES // (1000 if is_text else 1), 3), value, object if is_text else None
    )
    arrays = [large.T, np.arange(3), large[::-1]]
    messages = MessageWriter.of_result(Result(7, "abc", arrays), in_pieces=True).messages()
    head = next(messages)
    assert len(head) < 200
    for ours, right in zip(read_result(pb.Result.FromString(head), messages), arrays, strict=True):
        np.testing.assert_array_equal(ours, right, strict=True)
    assert not list(messages)


def test_the_wire_format_is_the_one_that_the_proto_file_states():
    arrays = [np.array([[1, 2], [3, 4]], np.int16).T, np.array(["é", ""], object)]
    first, second = pb.Result.FromString(write_result(Result(1, "ab", arrays))).outputs
    assert (first.dtype, first.data) == (pb.INT16, b"\1\0\3\0\2\0\4\0")
    assert (second.dtype, second.data) == (pb.STRING, b"\2\0\0\0\xc3\xa9\0\0\0\0")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"dtype": 0}, "not a type"),
        ({"dtype": pb.FLOAT32, "shape": [2], "data": b"1234"}, "takes 8 bytes, but 4"),
        ({"dtype": pb.FLOAT32, "shape": [-1, -1], "data": b"1234"}, "negative"),
        ({"dtype": pb.UINT8, "shape": [2**62, 4]}, "too large"),
        ({"dtype": pb.UINT8, "shape": [2**20, 2**20, 0]}, "'x'.*too large"),
        ({"dtype": pb.UINT8, "shape": [1] * 33, "data": b"1"}, "limit is 32"),
        ({"dtype": pb.BOOL, "data": b"\2"}, "0 or 1"),
        ({"dtype": pb.STRING, "shape": [2**20], "data": b"\0\0\0\0"}, "exactly"),
        ({"dtype": pb.STRING, "shape": [2**23]}, "too large"),
        ({"dtype": pb.STRING, "data": b"\5\0\0\0ab"}, "exactly"),
        ({"dtype": pb.STRING, "data": b"\0\0"}, "exactly"),
        ({"dtype": pb.STRING, "data": b"\1\0\0\0\xff"}, "utf-8"),
    ],
)
def test_a_malformed_tensor_is_refused(fields, problem):
    with pytest.raises(InputError, match=problem):
        read_tensors([pb.Tensor(name="x", **fields)])


tensors = st.builds(
    pb.Tensor,
    name=st.sampled_from("ab"),
    dtype=st.integers(0, 15),
    shape=st.lists(st.integers(-1, 3) | st.integers(-(2**63), 2**63 - 1), max_size=4),
    data=st.binary(max_size=24) | st.integers(0, 6).map(lambda n: bytes(4 * n)),
)


@settings(derandomize=True, deadline=None, max_examples=1000)
@given(st.lists(tensors, max_size=2), st.integers(0, 60), st.integers(0, 2), st.binary(max_size=2))
def test_any_bytes_give_exactly_their_arrays_or_an_input_error(given, at, dropped, noise):
    data = pb.InferRequest(inputs=given).SerializeToString()
    try:
        request = parse(pb.InferRequest.FromString, data[:at] + noise + data[at + dropped :])
        arrays = read_tensors(request.inputs)
    except InputError:
        return
    again = pb.Result.FromString(write_result(Result(1, arrays, arrays.values()))).outputs
    fields = [[(t.name, t.dtype, t.shape, t.data) for t in own] for own in (again, request.inputs)]
    assert fields[0] == fields[1]


@pytest.mark.parametrize(
    "data",
    [
        b"\x0a\0" * 10_000_000,
        pb.InferRequest(inputs=[pb.Tensor(shape=[1] * 300_000)]).SerializeToString(),
        pb.InferRequest(inputs=[pb.Tensor(name="x" * 300_000)]).SerializeToString(),
    ],
    ids=["tensors", "dimensions", "name"],
)
def test_a_message_that_would_swell_is_refused_unparsed(data):
    def from_bytes(given):
        assert given is not data
        return pb.InferRequest.FromString(given)

    with pytest.raises(InputError, match="not tensors' data"):
        parse(from_bytes, data)


def test_a_result_too_large_for_a_message_is_that_requests_error():
    with pytest.raises(StageError, match="send fewer rows") as failure:
        write_result(Result(7, ["y"], [np.broadcast_to(np.uint8(1), 2**31)]))
    assert failure.value.id == 7


def test_a_result_is_a_sequence_with_names():
    a, b = np.zeros(1), np.ones(2)
    result = Result(1, ["a", "b"], [a, b])
    assert result[-1] is result["b"] is dict(result)["b"] is b
    assert (len(result), result.keys(), "a" in result, "c" in result) == (
        2,
        ["a", "b"],
        True,
        False,
    )
    with pytest.raises(KeyError, match="choose from 'a', 'b'"):
        result["c"]
