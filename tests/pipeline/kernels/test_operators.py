"""Every operator, on each GPU back end."""

from pathlib import Path

import numpy as np
import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.kernels import support
from stageline.pipeline.kernels.codegen import dialects
from stageline.pipeline.kernels.operators import OPERATORS
from stageline.pipeline.kernels.operators.elementwise import FORMULAS
from stageline.pipeline.kernels.program import Target, first_candidate
from tests.pipeline.kernels import chance
from tests.pipeline.kernels.cases import case, loads, lower, node_tests, run_together
from tests.pipeline.kernels.catalogue import CASES, FUSED, INTEGERS
from tests.pipeline.kernels.layers import (
    LONG_SUMS,
    embedding,
    exactly,
    recurrent,
    self_attention,
    signed,
    unsigned,
)
from tests.support.backends import GPU_KINDS


@pytest.mark.timeout(600)  # with nothing cached, PoCL compiles hundreds of kernels
@pytest.mark.parametrize("kind", GPU_KINDS)
def test_onnx_node_tests_pass_and_nine_in_ten_on_the_device(kind, tmp_path, unoptimized):
    cases = [each for each in node_tests() if "training_dropout" not in each.name and loads(each)]
    wrong, on_cpu = run_together(kind, cases, tmp_path)
    print(f"{len(cases) - len(on_cpu)} of {len(node_tests())} pass on the device")
    assert wrong == {}
    assert len(cases) - len(on_cpu) >= 0.9 * len(node_tests()) > 500


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_the_catalogue_agrees_with_onnx_runtime(kind, tmp_path):
    assert run_together(kind, CASES, tmp_path) == ({}, {})


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_random_windows_resizes_and_graphs_agree_with_onnx_runtime(kind, tmp_path):
    counts = {chance.window: 16, chance.resize: 100, chance.graph: 8}
    cases = [each for source, count in counts.items() for each in chance.draw(source, count)]
    wrong, on_cpu = run_together(kind, cases, tmp_path)
    assert wrong == {}
    assert all("dilated" in reason for reason in on_cpu.values())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", GPU_KINDS)
def test_integer_products_are_exact_at_any_precision(kind, precision, tmp_path):
    tuned = exactly(unsigned(70, 300) | 128, signed(300, 70) | 64, np.uint8(0), signed(70))
    assert run_together(kind, [LONG_SUMS, tuned], tmp_path, precision=precision) == ({}, {})


def test_an_integer_product_is_never_left_to_a_library(tmp_path):
    def any_but_a_library(task):
        assert "library" not in task.candidates
        return first_candidate(task)

    assert lower(LONG_SUMS, tmp_path, Target(libraries=["matrices"], choose=any_but_a_library))


def test_every_operator_has_a_case():
    nodes = (node for each in [*CASES, *node_tests()] for node in each.model.graph.node)
    assert {f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes} >= set(OPERATORS)


def test_the_manual_lists_the_operators():
    manual = Path(__file__).parents[3] / "docs/operators.md"
    assert support.table() in manual.read_text(), "run `make docs`"


def test_nvrtc_compiles_every_kind_of_kernel(tmp_path):
    from stageline.pipeline.stages.cuda.nvrtc import compile_for

    def every_candidate(task):
        return [launch for candidate in task.candidates.values() for launch in candidate()]

    tall = case("MatMul(a, b)", a=(200, 8), b=(8, 8))
    one_each = {each.model.graph.node[0].op_type: each for each in node_tests() if loads(each)}
    programs = [lower(each, tmp_path) for each in CASES]
    programs += [lower(one_each[name], tmp_path) for name in one_each if name in FORMULAS]
    for each in tall, FUSED[-2][1]:
        programs.append(lower(each, tmp_path, Target(half=True, choose=every_candidate)))
    kernels = {launch.kernel for program in programs for launch in program.launches}
    assert len(kernels) > 150
    assert compile_for("sm_90", dialects.module_text(dialects.CUDA, kernels)).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("body", "contracts"),
    [("a = Mul(x, x) b = Mul(z, z) y = Sub(a, b)", False), ("MatMul(x, z)", True)],
)
def test_nvrtc_contracts_only_in_inner_loops(body, contracts, tmp_path, monkeypatch):
    from stageline.pipeline.stages.cuda import nvrtc

    monkeypatch.setattr(nvrtc.nvrtc, "getCUBIN", nvrtc.nvrtc.getPTX)
    kernels = {each.kernel for each in lower(case(body, x=(4, 4), z=(4, 4)), tmp_path).launches}
    ptx = nvrtc.compile_for("compute_90", dialects.module_text(dialects.CUDA, kernels))
    # The assembler is free to contract a product that names no rounding.
    assert (b"fma.rn.f32" in ptx, b"mul.f32" in ptx) == (contracts, False)


@pytest.mark.parametrize(
    "each",
    [
        case("Add(a, b)", a=(3,), b=(4,)),
        case("MatMul(a, b)", a=(3, 4), b=(5, 2)),
        case("Gemm(a, b, c)", a=(3, 4), b=(4, 2), c=(5, 3, 2)),
        case("Reshape(x, s)", x=(7,), s=[2, -1]),
        case("Concat<axis=0>(a, b)", a=(2, 3), b=(2, 4)),
        case("Concat<axis=1>(a, b)", a=(2, 3), b=(0, 5)),
        case("ArgMax<axis=1>(x)", x=(2, 0)),
        case("MaxPool<kernel_shape=[4]>(x)", x=(1, 1, 2)),
        case("Conv<strides=[2]>(x, w)", x=(1, 1, 2), w=(1, 1, 3)),
        case("Conv(x, w)", x=(1, 2, 5, 5), w=(1, 3, 3, 3)),
        case("Conv(x, w)", x=(1, 3, 2, 2), w=(1, 3, 3, 3)),
        case("Conv(x, w, b)", x=(1, 3, 4, 4), w=(2, 3, 3, 3), b=(3,)),
        case("y1, y2 = Split(x, s)", x=(5,), s=[4, 4]),
        case("Softmax<axis=3>(x)", x=(2, 2)),
        case("Squeeze(x, a)", x=(2, 2), a=[0]),
        case("BatchNormalization(x, s, s, s, s)", x=(1, 4, 2), s=(3,)),
        case("GatherElements(x, i)", x=(6, 3), i=INTEGERS),
        case("GatherND(x, i)", x=(6, 3), i=INTEGERS),
        case("ConvTranspose(x, w)", x=(1, 2, 4), w=(3, 2, 1)),
        case("LayerNormalization(x, s)", x=(2, 4), s=(3,)),
        case("InstanceNormalization(x, s, s)", x=(1, 4, 2), s=(3,)),
        case("Pad(x, p)", x=(2, 2), p=[1, 1]),
        case("Pad(x, p)", x=(2,), p=[-2, -1]),
        case('Pad<mode="edge">(x, p)', x=(0,), p=[1, 1]),
        case('Resize(x, "", "", s)', x=(1, 0), s=np.array([1, 4])),
        case("Tile(x, r)", x=(2, 2), r=np.array([2])),
        case("DepthToSpace<blocksize=2>(x)", x=(1, 3, 2, 2)),
        case("y1, y2 = TopK(x, k)", x=(2, 3), k=np.array([4])),
        case("ScatterND(x, i, u)", x=(4, 2), i=np.array([[0]]), u=(1, 3)),
        case("ScatterND(x, i, u)", x=(4,), i=np.array([[0, 0]]), u=(1,)),
        case("MatMulInteger(a, b)", a=unsigned(3, 4), b=unsigned(5, 2)),
        case('MatMulInteger(a, a, "", z)', a=unsigned(3, 3), z=unsigned(2)),
        case("ConvInteger(x, w)", x=unsigned(1, 2, 5), w=unsigned(1, 3, 3)),
        case("LSTM<hidden_size=2>(x, w, r)", x=(3, 1, 5), w=(1, 8, 4), r=(1, 8, 2)),
        case("GRU<hidden_size=2>(x, w, w)", x=(0, 1, 2), w=(1, 6, 2)),
        case("com.microsoft.BiasGelu(x, b)", x=(2, 4), b=(3,)),
        case("com.microsoft.SkipLayerNormalization(x, z, s)", x=(1, 2, 4), z=(3, 4), s=(4,)),
        self_attention(m=np.ones((2, 4), np.int32)),
        case("com.microsoft.Attention<num_heads=2>(x, w, b)", x=(1, 2, 4), w=(4, 9), b=(9,)),
        embedding(p=(2, 9)),
    ],
    ids=lambda each: each.name,
)
def test_shapes_that_make_no_sense_fail_before_any_launch(each, tmp_path):
    with pytest.raises(ValueError, match=r"node 'y1?': ") as failure:
        lower(each, tmp_path)
    assert not isinstance(failure.value, ConfigError)


@pytest.mark.parametrize(
    ("each", "cause"),
    [
        (case("NonZero(x)", x=(3,)), "NonZero node 'y'.*do not have this operator"),
        (case("RandomNormalLike(x)", x=(3,)), "do not have this operator"),
        (case("Add(x, x)", x=np.ones(2)), "type of 'x', float64"),
        (case("MatMul(x, x)", x=INTEGERS), "do not have it for integers"),
        (case("y1, y2 = MaxPool<kernel_shape=[2]>(x)", x=(1, 1, 4)), "with indices"),
        (case("y1, y2 = TopK<sorted=0>(x, k)", x=(3,), k=[2]), "unsorted"),
        (recurrent("GRU", 'activations=["Sigmoid", "Relu"]'), "with other activations"),
        (recurrent("LSTM", "clip=1.0"), "with `clip`"),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_a_strict_stage_refuses_with_the_remedy(each, cause, tmp_path):
    with pytest.raises(ConfigError, match=f"{cause}.*put the stage on cpu"):
        lower(each, tmp_path)


def test_an_operator_that_a_later_opset_has_changed_is_left_to_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "NEWEST_OPSET", 13)
    assert lower(case("Neg(x)", x=(2,)), tmp_path).launches
    with pytest.raises(ConfigError, match="up to opset 13"):
        lower(case("Relu(x)", x=(2,)), tmp_path)
