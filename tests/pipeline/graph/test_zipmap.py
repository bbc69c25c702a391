import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from stageline.pipeline import ConfigError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.graph.reader import runnable
from stageline.pipeline.planner.planner import make_reference
from tests.support.models import assert_same, floats, reference

ML = "ai.onnx.ml"
CLASSES = ["north", "east", "south"]
MAP = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(1, None))
MAPS = helper.make_sequence_type_proto(MAP)
ROWS = helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, 2])
REQUEST = {"x": floats(5, 2)}


def write(path, nodes, inputs, outputs, **more):
    graph = helper.make_graph(nodes, "g", inputs, outputs, **more)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(ML, 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def classifier(folder, *more):
    nodes = [
        helper.make_node("Tanh", ["x"], ["scaled"]),
        helper.make_node(
            "LinearClassifier",
            ["scaled"],
            ["label", "scores"],
            domain=ML,
            classlabels_strings=CLASSES,
            coefficients=floats(6).tolist(),
            intercepts=[0.0] * 3,
            post_transform="SOFTMAX",
        ),
        helper.make_node("ZipMap", ["scores"], ["chances"], domain=ML, classlabels_strings=CLASSES),
        *more,
    ]
    label = helper.make_tensor_value_info("label", TensorProto.STRING, [1])  # as LightGBM has it
    outputs = [label, helper.make_value_info("chances", MAPS)]
    return write(folder / "model.onnx", nodes, [ROWS], outputs, value_info=outputs)


def expected(path):
    labels, maps = reference(path, REQUEST)
    return [labels, np.float32([[row[name] for name in CLASSES] for row in maps])]


@pytest.mark.parametrize("stages", [[{}], [{"until": "scaled"}, {}]])
def test_the_probabilities_come_as_a_column_for_each_class(start, tmp_path, stages):
    pipeline = start({"model": (path := classifier(tmp_path)), "stages": stages})
    assert_same(pipeline.infer(REQUEST), expected(path))
    assert [output["shape"] for output in pipeline.describe()["outputs"]] == [[None], [None, 3]]


def test_the_reference_gives_the_same_tensor(model, tmp_path):
    path = classifier(tmp_path)
    [stage] = make_reference(configure({"model": path}), tmp_path).stages
    assert_same(reference(stage.part.path, REQUEST), expected(path))
    plain = model("g (float[N] x) => (y) { y = Neg(x) }")
    assert runnable(plain, tmp_path) == plain


def test_other_maps_are_refused_by_name(tmp_path):
    path = classifier(tmp_path, helper.make_node("Optional", ["chances"], ["maybe"]))
    with pytest.raises(ConfigError, match="output 'chances' is not a tensor"):
        load_model(str(path))

    node = helper.make_node("DictVectorizer", ["row"], ["x"], domain=ML, string_vocabulary=CLASSES)
    write(path, [node], [helper.make_value_info("row", MAP)], [ROWS])
    with pytest.raises(ConfigError, match="input 'row' is not a tensor"):
        load_model(str(path))
