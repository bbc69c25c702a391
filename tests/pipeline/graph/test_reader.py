"""What the reader makes of tensors, wherever and however a file stores them."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from stageline.pipeline import ConfigError, InputError
from stageline.pipeline.core.ort import onnxruntime
from stageline.pipeline.graph.reader import read_model
from tests.support.models import floats, parse

COPY = "g (float[N] x) => (y) { y = Identity(x) }"


def in_graph(proto, tensor):
    proto.graph.initializer.append(tensor)


def in_attribute(proto, tensor):
    proto.graph.node.append(helper.make_node("Constant", [], ["c"], value=tensor))


def in_body(proto, tensor):
    body = helper.make_graph([], "body", [], [helper.make_empty_tensor_value_info("w")], [tensor])
    proto.graph.node.append(helper.make_node("If", ["x"], ["c"], then_branch=body))


def in_function(proto, tensor):
    constant = helper.make_node("Constant", [], ["c"], value=tensor)
    proto.functions.add(name="f", domain="local", node=[constant], output=["c"])


def in_sparse(proto, tensor):
    indices = numpy_helper.from_array(np.arange(tensor.dims[0]))
    proto.graph.sparse_initializer.add(values=tensor, indices=indices, dims=tensor.dims)


def external(name, count, data_type=TensorProto.UINT8, **where):
    tensor = TensorProto(name=name, data_type=data_type, dims=[count], data_location="EXTERNAL")
    for key, value in {"location": "data", **where}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


@pytest.fixture
def read(tmp_path):
    def written_and_read(*tensors, place=in_graph):
        proto = parse(COPY)
        for tensor in tensors:
            place(proto, tensor)
        (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
        weights = read_model(path).graph.initializers
        return {name: weight.const_value for name, weight in weights.items()}

    return written_and_read


@pytest.mark.parametrize("place", [in_graph, in_attribute, in_body, in_function, in_sparse])
@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.parametrize(
    ("data_type", "count", "size"),
    [(1, 3, 12), (1, 5000, 20_000), (TensorProto.INT4, 5, 3), (TensorProto.UINT4, 40_001, 20_001)],
)
def test_a_tensors_bytes_have_to_fill_its_shape(
    read, tmp_path, place, inline, data_type, count, size
):
    (tmp_path / "data").write_bytes(bytes(size + 8))

    def tensor(length):
        if inline:
            return TensorProto(name="w", data_type=data_type, dims=[count], raw_data=bytes(length))
        return external("w", count, data_type, length=length)

    read(tensor(size), place=place)
    for wrong in size - 1, size + 4:
        with pytest.raises(ConfigError, match=rf"'w' has {wrong} bytes, but .* takes {size};"):
            read(tensor(wrong), place=place)


@pytest.mark.parametrize("data_type", sorted(helper.get_all_tensor_dtypes()))
def test_so_do_its_listed_values(read, data_type):
    tensor = helper.make_tensor("w", data_type, [9], ["a" if data_type == 8 else 1] * 9)
    assert read(tensor)["w"].numpy().shape == (9,)
    for tensor.dims[0] in 5, 13:
        with pytest.raises(ConfigError, match=r"'w' has \d+ entries"):
            read(tensor)


def test_a_tensor_without_a_length_ends_at_the_next_one_or_with_its_file(read, tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(8)))
    padded = read(external("a", 3), external("b", 2, offset=4), external("tied", 2, offset=4))
    assert [tensor.numpy().tolist() for tensor in padded.values()] == [[0, 1, 2], [4, 5], [4, 5]]
    assert read(external("a", 8))["a"].numpy().tolist() == [*range(8)]
    for tensors, problem in (
        ([external("a", 5), external("b", 4, offset=4)], "'a' has 4 bytes"),
        ([external("a", 7)], "'a' has 8 bytes"),
        ([external("a", 9)], "missing or truncated"),
        ([external("a", -4, length=4)], r"'a' has the shape \[-4\]"),
        ([external("a", 4, offset=-4)], "not a valid model"),
        ([external("a", 4, offset="four")], "not a valid model"),
        ([external("a", 8, TensorProto.STRING)], "its type does not allow"),
    ):
        with pytest.raises(ConfigError, match=problem):
            read(*tensors)


def sparse(values, indices):
    tensors = (numpy_helper.from_array(np.asarray(each), "w") for each in (values, indices))
    return helper.make_sparse_tensor(*tensors, [2, 2])


def as_sparse(proto, tensor):
    proto.graph.sparse_initializer.append(tensor)


def test_sparse_values_go_to_their_indices(read):
    for tensor, dense in (
        (sparse([7, 8], [1, 2]), [[0, 7], [8, 0]]),
        (sparse([7, 8], [[0, 0], [1, 1]]), [[7, 0], [0, 8]]),
        (sparse([], []), [[0, 0], [0, 0]]),
        (sparse(np.array(["a"], object), [3]), [[b"", b""], [b"", b"a"]]),
    ):
        assert read(tensor, place=as_sparse)["w"].numpy().tolist() == dense


@pytest.mark.parametrize("indices", [[0], [0, 1, 2], [0, 4], [-1, 0], [[0, 0], [0, 2]], [0.0, 1]])
def test_each_sparse_value_needs_one_index_inside_the_shape(read, indices):
    with pytest.raises(ConfigError, match=r"'w' do not place its 2 values in the shape \[2, 2\]"):
        read(sparse([7, 8], indices), place=as_sparse)


def test_a_file_in_onnx_runtimes_format_is_named(model, tmp_path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(model(COPY), options)
    with pytest.raises(ConfigError, match=r"ONNX Runtime's own format.*give the \.onnx file"):
        read_model(tmp_path / "model.ort")


def test_an_input_with_a_default_is_set_as_its_refusal_says(model, start):
    path = model("g (float[2] x, float[2] gain) => (y) { y = Mul(x, gain) }", gain=floats(2))
    pipeline = start({"model": path})
    with pytest.raises(InputError, match=r"takes no input 'gain'.*default.*`load_params`"):
        pipeline.infer({"x": [1.0, 2.0], "gain": [3.0, 4.0]})
    pipeline.load_params({"gain": np.float32([3, 4])})
    assert pipeline.infer({"x": [1.0, 2.0]})[0].tolist() == [3, 8]
