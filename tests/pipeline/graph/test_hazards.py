"""No request reads memory that it did not write, and the checks cost good requests nothing."""

from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

from stageline.pipeline import InputError, StageError
from stageline.pipeline.core import ort
from stageline.pipeline.graph.guards import session as guards
from stageline.pipeline.graph.guards.nodes import add_guards
from stageline.pipeline.graph.guards.session import open_guarded
from tests.pipeline.graph.poison import leaks, variants, without_arena
from tests.support.backends import GPU_KINDS, Loaded
from tests.support.models import floats, parse, reference

JOIN = "g (float[?,?] a, float[?,?] b) => (float[?,?] y)"
SECRET = {"a": np.full((1, 64), 7, np.float32), "b": np.full((1, 64), 7, np.float32)}
ILL_FITTING = {"a": floats(1, 1), "b": floats(0, 100)}


def octets(*shape):
    return np.full(shape, 3, np.uint8)


WEIGHTS = {"s": np.float32(0.5), "z": np.uint8(1), "w": floats(1, 20, 4), "r": floats(1, 20, 5)}
FACTORS, IMAGES = (octets(2, 3), octets(3, 4)), (octets(1, 2, 3, 3), octets(1, 2, 2, 2))
ROWS = floats(2, 3), floats(2, 4)
LEAKY = {
    "y = Concat<axis=1>(a, b)": ROWS,
    "t = SequenceConstruct(a, b) y = ConcatFromSequence<axis=1>(t)": ROWS,
    "y = com.microsoft.QLinearConcat<axis=1>(s, z, a, s, z, b, s, z)": (octets(2, 3),) * 2,
    "y = MatMulInteger(a, b)": FACTORS,
    "y = QLinearMatMul(a, s, z, b, s, z, s, z)": FACTORS,
    "y = com.microsoft.QGemm(a, s, z, b, s, z)": FACTORS,
    "y = com.microsoft.MatMulIntegerToFloat(a, b, s, s)": FACTORS,
    "y = com.microsoft.DynamicQuantizeMatMul(a, b, s)": (floats(2, 3), octets(3, 4)),
    "p = DequantizeLinear(a, s, z) q = DequantizeLinear(b, s, z) m = MatMul(p, q)"
    " y = QuantizeLinear(m, s, z)": FACTORS,
    "y = ConvInteger(a, b)": IMAGES,
    "i = Constant<value = int64[1] {0}>() y = com.microsoft.RotaryEmbedding(a, i, b, b)": (
        floats(1, 2, 3, 8),
        floats(5, 4),
    ),
    "i = Constant<value = int64[1] {0}>()"
    " y = com.microsoft.RotaryEmbedding<num_heads=1>(a, i, b, b)": (floats(1, 3, 8), floats(5, 4)),
}


def loose(nodes, arrays, **options):
    """A model that takes any shapes."""
    model = parse(f"g () => () {{ {nodes} }}", **options, **WEIGHTS)
    for name, array in zip("abc", arrays, strict=False):
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, None))
    model.graph.output.add(name="y")
    return model


def test_without_guards_the_poison_does_show():
    nodes, arrays = next(iter(LEAKY.items()))
    plain = without_arena(ort.open_session, loose(nodes, arrays))
    assert any(leaks(plain, each) for each in variants(arrays))


@pytest.mark.parametrize("nodes", LEAKY)
def test_no_shape_gets_unwritten_memory_into_a_result(nodes):
    arrays, model = LEAKY[nodes], loose(nodes, LEAKY[nodes])
    plain, guarded = (without_arena(each, model) for each in (ort.open_session, open_guarded))
    feeds = dict(zip("ab", arrays, strict=True))
    np.testing.assert_array_equal(guarded.run(None, feeds), plain.run(None, feeds))
    if "Rotary" in nodes:  # which crashes on an empty head
        tried = [each for each in variants(arrays) if each[0].size]
    else:
        tried = list(variants(arrays))
    assert not [[a.shape for a in each] for each in tried if leaks(guarded, each)]


@pytest.mark.parametrize(
    ("nodes", "opset", "good", "bad", "problem"),
    [
        ("o, h, y = LSTM<hidden_size=5>(a, w, r)", 17, [(3, 2, 4)], [(0, 2, 4)], "the empty 'a'"),
        ("o, h, y = LSTM<hidden_size=5>(a, w, r)", 17, [(3, 2, 4)], [(3, 0, 4)], "the empty 'a'"),
        (
            "y = Scan<num_scan_inputs=1, body=sum (float[2] t, float[2] e) => (float[2] u)"
            ' { u = Add(t, e) }>("", a, b)',
            8,
            [(1, 2), (1, 3, 2)],
            [(1, 2), (1, 0, 2)],
            "the empty 'b'",
        ),
        (
            'o, k, y = com.microsoft.MultiHeadAttention<num_heads=2>(a, a, b, "", "", "", c, c)',
            17,
            [(1, 3, 8), (1, 3, 8), (1, 2, 5, 4)],
            [(1, 3, 8), (1, 3, 16), (1, 2, 5, 4)],
            "cannot join 'b', 'c'",
        ),
    ],
)
def test_a_state_that_would_stay_unwritten_is_an_error(nodes, opset, good, bad, problem):
    good, bad = ({n: floats(*s) for n, s in zip("abc", x, strict=False)} for x in (good, bad))
    model = loose(nodes, good.values(), opset=opset).SerializeToString()
    session = open_guarded(model)
    with pytest.raises(Exception, match=problem):
        session.run(None, bad)
    np.testing.assert_array_equal(session.run(None, good), ort.open_session(model).run(None, good))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Concat<axis=1>(a, b)",
        # The values would come back in the error about an index out of range.
        "c = Concat<axis=1>(a, b) i = Cast<to=7>(c) y = Gather(table, i)",
        "p = Cast<to=10>(a) q = Cast<to=10>(b) c = Concat<axis=-1>(p, q) y = Cast<to=1>(c)",
        "n = Size(a) c = Cast<to=9>(n) y = If(c) <then_branch = t () => (float[?,?] u)"
        " { u = Concat<axis=1>(a, b) }, else_branch = e () => (float[?,?] v) { v = Neg(a) }>",
        'y = local.Join(a, b) } <domain: "local", opset_import: ["": 17]>'
        " Join (p, q) => (r) { r = Concat<axis=1>(p, q)",
    ],
)
def test_an_ill_fitting_empty_input_fails_alone(model, nodes):
    path = model(f"{JOIN} {{ {nodes} }}", table=floats(8))
    small = {"a": np.ones((1, 1), np.float32), "b": np.zeros((1, 0), np.float32)}
    with closing(Loaded("cpu", path)) as stage:
        for good in SECRET, SECRET, small:
            np.testing.assert_array_equal(stage(good), reference(path, good))
            with pytest.raises(InputError, match=r"^the Concat .* cannot join .* do not fit"):
                stage(ILL_FITTING)


def test_a_tensor_that_values_make_empty_is_caught_in_a_replay(model):
    path = model(
        "g (float[1,4] a, bool[1] keep) => (float[1,8] y)"
        "{ b = Compress<axis=0>(a, keep) y = Concat<axis=1>(a, b) }"
    )
    a = floats(1, 4)
    with closing(Loaded("cpu", path)) as stage:
        for _ in range(2):
            np.testing.assert_array_equal(
                stage({"a": a, "keep": np.array([True])})[0], [[*a[0]] * 2]
            )
        with pytest.raises(InputError, match="cannot join 'a', 'b'"):
            stage({"a": a, "keep": np.array([False])})
    assert stage.modes == ["capture", "replay"]


def test_sizes_that_a_join_hides_prove_nothing_for_the_next(model):
    """Inference takes the rows of `c` from `a`, and ONNX Runtime takes them from `b`."""
    path = model(
        f"{JOIN} <int64[4] wider = {{0, 0, 0, 50}}>"
        "{ c = Concat<axis=1>(a, b) p = Pad(a, wider) y = Concat<axis=1>(c, p) }"
    )
    with closing(Loaded("cpu", path)) as stage, pytest.raises(InputError, match="'c', 'p'"):
        stage({"a": floats(0, 0), "b": floats(1, 3)})


@pytest.mark.parametrize("kind", GPU_KINDS)
@pytest.mark.parametrize(
    "nodes",
    ["y = Concat<axis=1>(p, b)", "t = SequenceConstruct(p, b) y = ConcatFromSequence<axis=1>(t)"],
)
def test_a_gpu_stage_and_its_cpu_segments_refuse_it(model, kind, nodes):
    path = model(f"{JOIN} {{ p = Neg(a) {nodes} }}")
    with closing(Loaded(kind, path)) as stage:
        np.testing.assert_array_equal(stage(SECRET), reference(path, SECRET))
        with pytest.raises(ValueError, match="cannot join"):
            stage(ILL_FITTING)


def test_a_second_client_gets_an_error_from_a_remote_stage(model, serve, serve_worker):
    path = model(f"{JOIN} {{ p = Neg(a) q = Neg(b) y = Concat<axis=1>(p, q) }}")
    server = serve(serve_worker().hosting({"model": str(path), "stages": [{"until": "p"}, {}]}, 1))
    first, second = server.client(), server.client()
    for _ in range(2):
        np.testing.assert_array_equal(first.infer(SECRET)[0], np.full((1, 128), -7))
        with pytest.raises((InputError, StageError), match="cannot join 'p', 'q'"):
            second.infer(ILL_FITTING)


def test_joins_that_always_fit_get_no_check():
    model = parse(
        "g (float[N,T] x) => (float[?,?] y) <int64[1] one = {1}>"
        "{ n = Neg(x) both = Concat<axis=1>(x, n) s = Shape(both) t = Concat<axis=0>(one, s)"
        "  y = Reshape(both, t) }"
    )
    assert add_guards(model.SerializeToString()) is None


def test_an_annotation_is_no_proof():
    model = parse(
        "g (float[N,I] a, float[N,J] b) => (float[N,K] y) <float[N,I] p, float[N,J] q>"
        "{ p = Neg(a) q = Neg(b) y = Concat<axis=1>(p, q) }"
    )
    assert add_guards(model.SerializeToString())


@pytest.fixture
def branches(model):
    """Each convolution fuses with what follows, and stays in a blocked layout through the join."""
    return str(
        model(
            "g (float[?,16,?,?] a, float[?,16,?,?] b) => (float[?,?,?,?] y)"
            "{ c = Conv(a, w) p = Relu(c) d = Conv(b, w) q = Relu(d) j = Concat<axis=1>(p, q)"
            "  y = Conv(j, v) }",
            w=floats(16, 16, 3, 3),
            v=floats(16, 32, 3, 3),
        )
    )


def test_the_kernels_and_the_bits_stay_those_of_onnx_runtime(branches, tmp_path):
    guards._save_optimized(branches, own := str(tmp_path / "own.onnx"), threads=1)
    session = open_guarded(branches)
    theirs = onnx.load(own).graph.node
    ours = onnx.load_model_from_string(session._model_bytes).graph.node
    kernels = [node.op_type for node in ours if not node.output[0].startswith("@guard")]
    assert kernels == [node.op_type for node in theirs]
    assert "Relu" not in kernels
    feeds = {"a": floats(1, 16, 9, 9), "b": floats(1, 16, 9, 9, seed=1)}
    np.testing.assert_array_equal(session.run(None, feeds), reference(branches, feeds))


def test_the_original_is_guarded_if_the_optimized_graph_cannot_be_read(branches, monkeypatch):
    onnx.save(onnx.load(branches), branches, save_as_external_data=True)
    monkeypatch.setattr(
        guards, "_save_optimized", lambda _, path, __: Path(path).write_text("Concat")
    )
    with pytest.raises(Exception, match="cannot join 'p', 'q'"):
        open_guarded(branches).run(None, {"a": floats(1, 16, 9, 9), "b": floats(0, 16, 9, 9)})
