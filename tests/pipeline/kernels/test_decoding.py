"""The operators of decoders. Their right answers are checked with the catalogue's."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.kernels.codegen import dialects, panels
from stageline.pipeline.kernels.program import Target
from stageline.pipeline.kernels.tensor import Tensor
from stageline.pipeline.stages.gpu.gpu import Gpu
from stageline.pipeline.stages.gpu.tuner import Tuner
from stageline.pipeline.stages.step import Row
from tests.conftest import missing
from tests.pipeline.kernels import decoding
from tests.pipeline.kernels.cases import case, lower, run_together, weight
from tests.pipeline.kernels.decoding import (
    FEW_ROWS,
    INT4,
    codes,
    grouped,
    multi_head,
    packed,
    rotary,
)
from tests.support import decoders
from tests.support.backends import GPU_KINDS, Loaded
from tests.support.models import assert_same
from tests.support.observe import run_tests


def weight_bytes(program):
    tensors = (x for launch in program.launches for x in launch.arguments if isinstance(x, Tensor))
    return sum(buffer.size for buffer in {x.buffer for x in tensors if x.is_constant})


@pytest.mark.parametrize("slices", panels.SLICES)
@pytest.mark.parametrize("kind", [each for each in GPU_KINDS if each.values != ("opencl",)])
def test_products_of_few_rows_are_right_in_any_number_of_slices(
    kind, slices, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        Tuner, "choose", lambda _, task, refused: task.candidates[f"{slices} slices"]()
    )
    assert run_together(kind, FEW_ROWS, tmp_path) == ({}, {})


@pytest.mark.standin
def test_nvrtc_compiles_them_and_a_cache_in_half_precision(tmp_path, monkeypatch):
    from stageline.pipeline.stages.cuda.nvrtc import compile_for

    target = Target(
        half=True, choose=lambda task: task.candidates[f"{max(panels.SLICES)} slices"]()
    )
    kernels = {launch.kernel for x in FEW_ROWS for launch in lower(x, tmp_path, target).launches}
    model = decoders.write_decoder(tmp_path, precision="int4", layers=1)
    load = Gpu.load

    def note(gpu, program):
        kernels.update(launch.kernel for launch in program.launches)
        return load(gpu, program)

    monkeypatch.setattr(Gpu, "load", note)
    with closing(decoders.OneStage("cuda-standin", model, 1, 256, precision="fp16")) as stage:
        stage.step([Row(0)], [[0]], 256)
    assert any("vload_half4" in kernel.text for kernel in kernels)
    assert compile_for("sm_90", dialects.module_text(dialects.CUDA, kernels)).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "each",
    [packed((1,), depth=256, columns=64), decoding.dequantized(INT4, depth=256, columns=64)],
    ids=["MatMulNBits", "DequantizeLinear"],
)
@pytest.mark.parametrize("serial", [False, True])
def test_weights_of_4_bits_stay_that_small(each, serial, tmp_path):
    in_the_file = sum(len(tensor.raw_data) for tensor in each.model.graph.initializer)
    assert weight_bytes(lower(each, tmp_path, Target(serial))) == in_the_file


def test_a_table_that_is_also_the_head_is_on_the_device_once(tmp_path):
    each = case(
        """table = Reshape(b, rows)
        e = com.microsoft.GatherBlockQuantized<block_size=32>(table, i, s)
        y = com.microsoft.MatMulNBits<K=64, N=32, bits=4, block_size=32>(e, b, s)""",
        i=np.array([[1]]),
        b=codes(32, 2, 16),
        s=weight(32, 2),
        rows=[32, -1],
    )
    assert weight_bytes(lower(each, tmp_path)) == 32 * 2 * (16 + 4)


@pytest.mark.parametrize(
    "each",
    [
        case("Attention<is_causal=1>(q, k, k)", 23, q=(2, 4, 5, 8), k=(2, 2, 5, 8)),
        multi_head(', "", m', ", unidirectional=1", m=np.ones((2, 3), np.int32)),
    ],
    ids=["Attention", "MultiHeadAttention"],
)
def test_the_scores_of_attention_never_reach_memory(each, tmp_path):
    assert sum("weights[KEYS]" in x.kernel.text for x in lower(each, tmp_path).launches) == 1


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_a_length_or_a_position_past_the_end_fails_only_its_request(kind, tmp_path, unoptimized):
    each = decoding.turning([8, 3], more=", i", i=np.array([[199], [0]]))
    with closing(Loaded(kind, each.save(tmp_path), strict=True)) as stage:
        for bad in {"n": np.int32([8, 2])}, {"n": np.int32([7, -1])}, {"i": each.feeds["i"] + 1}:
            assert_same(stage(each.feeds), each.answers())
            with pytest.raises(IndexError, match=r"node 'y': .* cache of 8 tokens.* table of 200"):
                stage(each.feeds | bad)
        other = each._replace(feeds=each.feeds | {"n": np.int32([1, 7])})
        assert_same(stage(other.feeds), other.answers())
    assert stage.modes == ["capture", *["replay"] * 3]


@pytest.mark.opencl
def test_no_kernel_leaves_the_cache_or_races():
    if not shutil.which("oclgrind"):
        missing("Oclgrind is not installed")
    oclgrind = "oclgrind", "--data-races", "--build-options", "-O2"  # see test_oclgrind.py
    run_tests(Path(__file__).with_name("decoding_under_oclgrind.py"), *oclgrind)


@pytest.mark.parametrize(
    "each",
    [
        packed((2,))._replace(feeds={"a": np.ones((2, 32), np.float32)}),
        decoding.lookup(codes(19, 40)),
        decoding.lookup(codes(19, 24), codes(19, 1)),
        grouped([3], q=(1, 1, 100)),
        grouped([3], size=12),
        grouped([3], q=(2, 1, 128)),
        grouped([3], pv=(1, 2, 6, 16)),
        grouped([3], count=4),
        grouped([3], more=', "", "", "", "", h', h=(3,)),
        decoding.turning([3], pairs=16),
        rotary(ids=[[1, 2]]),
        rotary(x=(2, 2, 3, 8)),
        multi_head(k=(2, 3, 8)),
        multi_head(', "", m', m=np.ones((2, 4), np.int32)),
        case("Attention(q, k, k)", 23, q=(1, 3, 2, 8), k=(1, 2, 2, 8)),
        case("Attention(q, q, q, m)", 23, q=(1, 1, 2, 8), m=(2, 3)),
        case("DequantizeLinear<block_size=2>(x, s)", 21, x=np.ones((2, 5), np.int8), s=(2, 2)),
    ],
    ids=lambda each: each.name,
)
def test_shapes_that_make_no_sense_fail_before_any_launch(each, tmp_path):
    with pytest.raises(ValueError, match=r"node 'y': ") as failure:
        lower(each, tmp_path)
    assert not isinstance(failure.value, ConfigError)


def test_a_strict_stage_counts_every_operator_that_it_lacks(tmp_path):
    nodes = ["Hardmax", "Det", "Hardmax", "Mish", "Shrink", "Hardmax", "Det", "NonZero"]
    body = " ".join(f"y{i} = {name}(x)" for i, name in enumerate(nodes))
    with pytest.raises(ConfigError) as failure:
        lower(case(f"{body} y = Add(d, d)", 18, x=(2, 2), d=np.ones(2)), tmp_path)
    lacking = r"Hardmax node 'y0'.*\(3 nodes\); Det .*\(2 nodes\); .*NonZero .*\(1 node\); Add "
    assert failure.match(lacking)
