"""A cut model gives what the whole one gives."""

import os
import shutil

import numpy as np
import onnx
import pytest

from stageline.pipeline import ConfigError, InputError
from tests.support.models import assert_same, floats, reference


@pytest.fixture
def check(start):
    def run(path, untils, requests, **keys):
        stages = [*({"until": until} if until else {} for until in untils), {}]
        pipeline = start({"model": path, "stages": stages, **keys})
        for request, result in zip(requests, pipeline.stream(requests), strict=True):
            assert_same(result, reference(path, request))
        return pipeline

    return run


def test_a_tensor_that_skips_stages_stays_with_its_request(model, check):
    path = model(
        """g (float[N,64] x) => (y) {
        a = Neg(x)  t = MatMul(a, w)  b = MatMul(t, v)  c = Add(a, b)  y = Mul(a, c) }""",
        w=floats(64, 4096),
        v=floats(4096, 64),
    )
    requests = [{"x": floats(1 + seed % 7, 64, seed=seed)} for seed in range(500)]
    pipeline = check(path, "abc", requests[:20], queue={"depth": 1})
    for request, result in zip(requests, pipeline.stream(requests), strict=True):
        assert_same(result, reference(path, request))


def test_inputs_may_be_read_late_everywhere_or_never(model, check):
    path = model(
        """g (float[N] x, float[N] late, float[N] every, float[2] never) => (y) {
        a = Add(x, every)  b = Mul(a, every)  y = Sum(b, every, late) }"""
    )
    sizes = {"x": 5, "late": 5, "every": 5, "never": 2}
    requests = [
        {name: floats(size, seed=10 * i + j) for j, (name, size) in enumerate(sizes.items())}
        for i in range(8)
    ]
    check(path, "ab", requests)


def test_early_outputs_come_with_the_rest_in_the_models_order(model, check):
    path = model(
        """g (float[N] x) => (y, unread, a) {
        unread = Abs(x)  a = Neg(x)  b = Exp(a)  y = Add(a, b) }"""
    )
    pipeline = check(path, [["unread", "a"], "b"], [{"x": floats(n)} for n in (3, 3, 900)])
    assert pipeline.infer({"x": floats(1)}).keys() == ["y", "unread", "a"]


def test_an_output_may_be_an_input_a_weight_a_constant_or_another_output(model, start):
    path = model(
        """g (float[2] x) => (float[2] x, float[2] w, k, y, twin, y) <float[2] w = {1, 2}> {
        k = Constant<value = float[1] {7}>()  a = Neg(x)  y = Add(a, w)  twin = Identity(y) }"""
    )
    pipeline = start({"model": path, "stages": [{"until": "a"}, {}]})
    for x in 10.0, 20.0, 30.0:
        result = pipeline.infer({"x": [x, x]})
        assert [list(array) for array in result] == [[x, x], [1, 2], [7], *[[1 - x, 2 - x]] * 3]
        assert not np.shares_memory(result[3], result[5])


def test_each_reader_holds_its_own_constants_and_no_others(model, check):
    path = model(
        """g (float[N,20] x) => (y) {
        t = Transpose(shared)  a = MatMul(x, t)  b = MatMul(a, own)  y = MatMul(b, t) }""",
        shared=floats(20, 20),
        own=floats(20, 20, seed=1),
    )
    pipeline = check(path, "ab", [{"x": floats(2, 20)}])
    parts = [stage.part for stage in pipeline._engine.plan.stages]
    weights = [[each.name for each in onnx.load(part.path).graph.initializer] for part in parts]
    assert weights == [["shared"], ["own"], ["shared"]]
    assert [part.inputs for part in parts] == [["x"], ["a"], ["b"]]


def test_weights_listed_as_inputs_are_neither_demanded_nor_silently_ignored(model, check):
    path = model(
        "g (float[2] x, float[2] w) => (float[2] y) { a = Add(x, w) y = Mul(a, w) }",
        opset=8,
        w=floats(2),
    )
    proto = onnx.load(path)
    proto.ir_version = 3
    onnx.save(proto, path)
    pipeline = check(path, "a", [{"x": floats(2, seed=1)}])
    with pytest.raises(InputError, match="no input 'w'"):
        pipeline.set_input("w", floats(2))


def test_the_rank_at_a_cut_may_be_unknown_and_vary(model, check):
    path = model(
        """g (float[N] x, int64[R] shape) => (y) {
        a = Reshape(x, shape)  b = com.microsoft.Gelu(a)  y = Neg(b) }"""
    )
    cases = [(6, [6]), (6, [2, 3]), (1, []), (6, [1, 3, 2]), (6, [3, 2])]
    check(path, "ab", [{"x": floats(n), "shape": np.array(s, np.int64)} for n, s in cases])


def test_stale_shape_annotations_are_ignored(model, start):
    path = model(
        "g (float[N,3] x) => (float[1,3] y) <float[1,9,9] a> { a = Neg(x) y = Add(a, a) }",
    )
    pipeline = start({"model": path, "stages": [{"until": "a"}, {}]})
    for _ in range(2):
        assert_same(pipeline.infer({"x": floats(4, 3)}), [floats(4, 3) * -2])
    assert pipeline.describe()["outputs"][0]["shape"] == ["N", 3]


def test_sizes_at_a_cut_may_depend_on_the_data(model, check):
    path = model("g (float[5000] x) => (y) { a = NonZero(x) y = Neg(a) }")
    counts = 3, 3, 0, 5000, 3
    check(path, "a", [{"x": (np.arange(5000) < n).astype(np.float32)} for n in counts])


def test_branches_and_functions_keep_what_they_read(model, check):
    path = model(
        """g (bool c, float[N] x) => (y) <float[1] hidden = {3}> {
        a = local.twice(x)  b = Abs(x)
        y = If(c) <then_branch = t () => (float[N] p) { p = Mul(a, hidden) },
                   else_branch = e () => (float[N] q) { q = local.twice(b) }> }
        <domain: "local", opset_import: ["": 17]> twice (v) => (w) { w = Add(v, v) }"""
    )
    requests = [{"c": np.array(c), "x": floats(4)} for c in (True, False, True)]
    check(path, "ab", requests)
    check(path, [None], requests)


def test_a_random_draw_is_made_once_for_all_its_readers(model, start):
    path = model(
        """g (float[3] x) => (a, y) {
        r = RandomNormal<shape=[3]>()  a = Add(x, r)  y = Add(r, x) }"""
    )
    pipeline = start({"model": path, "stages": [{"until": "a"}, {}]})
    first, second = (pipeline.infer({"x": floats(3)}) for _ in range(2))
    assert list(first[0]) == list(first[1]) != list(second[0]) == list(second[1])


def test_nodes_may_be_out_of_order_and_share_a_name(model, check):
    path = model(
        """g (float[N] x) => (y) <float top = {1}> {
        [same] y = Clip(b, "", top)  [same] b = Exp(a)  [same] a = Neg(x) }"""
    )
    whole = onnx.load(path)
    for node in whole.graph.node:
        node.name = ""
    pipeline = check(path, [None], [])
    onnx.save(whole, path)
    assert_same(pipeline.infer({"x": floats(9)}), reference(path, {"x": floats(9)}))


def test_external_weights_are_found_beside_the_model(model, check):
    path = model("g (float[N,80] x) => (y) { a = MatMul(x, w) y = Neg(a) }", w=floats(80, 80))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    check(path, [None], [{"x": floats(2, 80)}])
    path.with_name("weights.bin").unlink()
    with pytest.raises(ConfigError, match=r"weights\.bin, which is missing"):
        check(path, [], [])


def test_measuring_finds_where_the_time_is(model, start):
    light = " ".join(f"x{i + 1} = Sin(x{i})" for i in range(8))
    path = model(
        f"g (float[4,2000] x0) => (y) {{ {light} a = MatMul(x8, w) y = MatMul(a, w) }}",
        w=floats(2000, 2000),
    )
    stages = start({"model": path, "devices": ["cpu", "cpu"]}).describe()["stages"]
    assert [stage["nodes"] for stage in stages] == [9, 1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda good: b"", "is empty"),
        (lambda good: good[:-40], "is truncated"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "git lfs pull"),
        (lambda good: b"<!doctype html>", "is not an ONNX model"),
    ],
)
def test_a_file_that_is_not_a_model_is_named_for_what_it_is(model, start, damage, message):
    path = model("g (float[N] x) => (y) { y = Add(x, w) }", w=floats(100))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigError, match=message):
        start({"model": path})


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("a = Add(x, y) y = Neg(a)", 17, "has a cycle"),
        ("y = Add(x, nowhere)", 17, "nothing in it writes the tensor 'nowhere'"),
        ("y = Neg(x)", 999, "older opset"),
        ("y = NoSuchOperator(x)", 17, "NoSuchOperator"),
        ("y = SplitToSequence(x)", 17, "output 'y' is not a tensor"),
    ],
)
def test_a_broken_model_is_refused_with_the_cause(model, start, body, opset, message):
    with pytest.raises(ConfigError, match=f"model.onnx: .*{message}"):
        start({"model": model(f"g (float[2] x) => (y) {{ {body} }}", opset=opset)})


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_weights_may_be_linked_into_a_cache_but_not_lie_anywhere_else(model, check, tmp_path, link):
    body = "a = MatMul(x, w) b = Reshape(a, shape) y = Neg(b)"
    path = model(f"g (float[N,80] x) => (y) {{ {body} }}", w=floats(80, 80), shape=[-1])
    expected = reference(path, {"x": floats(2, 80)})
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in path.name, "w":
        link(tmp_path / name, snapshot / name)
    assert_same(check(snapshot / path.name, "a", []).infer({"x": floats(2, 80)}), expected)

    (alone := tmp_path / "alone").mkdir()
    shutil.copy(path, alone)
    (alone / "w").symlink_to(tmp_path / "w")
    with pytest.raises(ConfigError, match="outside its folder"):
        check(alone / path.name, "a", [])


def test_sparse_weights_and_the_long_name_of_the_default_domain(model, check):
    path = model("g (float[2,2] x) => (y) { a = Neg(x) y = Add(a, w) }")
    proto = onnx.load(path)
    proto.opset_import[0].domain = "ai.onnx"
    values = onnx.numpy_helper.from_array(np.float32([7]), "w")
    indices = onnx.numpy_helper.from_array(np.array([[1, 0]]))
    proto.graph.sparse_initializer.add(values=values, indices=indices, dims=[2, 2])
    onnx.save(proto, path)
    assert check(path, "a", []).infer({"x": np.zeros((2, 2))})[0].tolist() == [[0, 0], [7, 0]]


def test_a_ladder_of_diamonds_and_a_long_chain_are_cut_by_measurement(model, check):
    rung = "l{0} = Sin(x{0}) r{0} = Cos(x{0}) x{1} = Add(l{0}, r{0})"
    for step, count in (rung, 200), ("x{1} = Sin(x{0})", 3000):
        body = " ".join(step.format(i, i + 1) for i in range(count))
        check(model(f"g (float[9] x0) => (x{count}) {{ {body} }}"), [None] * 2, [{"x0": floats(9)}])


def test_a_stage_may_have_over_2_gb_of_weights(model, start, tmp_path):
    rows, width = 600_000, 1000
    with (tmp_path / "table").open("wb") as file:  # all zeros but the last row, and sparse on disk
        file.seek((rows - 1) * width * 4)
        file.write(floats(width).tobytes())
    proto = onnx.load(path := model("g (int64[1] i) => (y) { a = Gather(w, i) y = Neg(a) }"))
    table = proto.graph.initializer.add(name="w", data_type=1, dims=[rows, width], data_location=1)
    table.external_data.add(key="location", value="table")
    path.write_bytes(proto.SerializeToString())
    pipeline = start({"model": path, "stages": [{"until": "a"}, {}]})
    assert_same(pipeline.infer({"i": [rows - 1]}), [-floats(1, width)])


def test_a_long_list_of_sizes_stays_where_type_inference_sees_it(model, check):
    parts = ", ".join(f"p{i}" for i in range(200))
    body = f"{parts} = Split(x, sizes) y = Add(p0, p199)"
    check(
        model(f"g (float[200] x) => (y) {{ {body} }}", sizes=[1] * 200),
        ["p0"],
        [{"x": floats(200)}],
    )
