import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from stageline.client import InputError, Result
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.arrays import DTYPES, STRING
from stageline.proto.messages import read_result, read_tensors, write_result

shapes = hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
numbers = hnp.arrays(st.sampled_from([t for t in DTYPES.values() if t != STRING]), shapes)
strings = hnp.arrays(STRING, shapes, elements=st.text(max_size=5))


@settings(derandomize=True, deadline=None)
@given(numbers | strings)
def test_an_array_survives_the_wire(array):
    wire = write_result(pb.Result(), Result(7, ["y"], [array.T])).SerializeToString()
    result = read_result(pb.Result.FromString(wire))
    np.testing.assert_array_equal(result["y"], array.T, strict=True)
    assert result.id == 7 and result[0].flags.writeable


def test_the_wire_format_is_the_one_that_the_proto_file_states():
    arrays = [np.array([[1, 2], [3, 4]], np.int16).T, np.array(["é", ""], object)]
    first, second = write_result(pb.Result(), Result(1, "ab", arrays)).outputs
    assert (first.dtype, first.data) == (pb.INT16, b"\1\0\3\0\2\0\4\0")
    assert (second.dtype, second.data) == (pb.STRING, b"\2\0\0\0\xc3\xa9\0\0\0\0")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"dtype": 0}, "not a type"),
        ({"dtype": pb.FLOAT32, "shape": [2], "data": b"1234"}, "takes 8 bytes, but 4"),
        ({"dtype": pb.FLOAT32, "shape": [-1, -1], "data": b"1234"}, "negative"),
        ({"dtype": pb.UINT8, "shape": [2**62, 4]}, "bytes"),
        ({"dtype": pb.UINT8, "shape": [2**62, 4, 0]}, "'x'"),
        ({"dtype": pb.UINT8, "shape": [1] * 33, "data": b"1"}, "limit is 32"),
        ({"dtype": pb.BOOL, "data": b"\2"}, "0 or 1"),
        ({"dtype": pb.STRING, "shape": [2**40], "data": b"\0\0\0\0"}, "exactly"),
        ({"dtype": pb.STRING, "data": b"\5\0\0\0ab"}, "exactly"),
        ({"dtype": pb.STRING, "data": b"\0\0"}, "exactly"),
        ({"dtype": pb.STRING, "data": b"\1\0\0\0\xff"}, "utf-8"),
    ],
)
def test_a_malformed_tensor_is_refused(fields, problem):
    with pytest.raises(InputError, match=problem):
        read_tensors([pb.Tensor(name="x", **fields)])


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
