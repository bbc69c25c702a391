from itertools import combinations

import numpy as np
import pytest

from stageline.pipeline.kernels.program import Target
from stageline.pipeline.kernels.tensor import FLOAT, HALF, Tensor
from tests.pipeline.kernels.cases import case, lower, weight
from tests.pipeline.kernels.catalogue import FUSED


@pytest.mark.parametrize(("kernels", "each"), FUSED, ids=range(len(FUSED)))
def test_nodes_fuse(kernels, each, tmp_path):
    assert len(lower(each, tmp_path).launches) == kernels


def test_a_batch_norm_is_folded_into_the_weights(tmp_path):
    _, each = next(entry for entry in FUSED if "n = BatchNormalization" in entry[1].name)
    assert "sqrt" not in "".join(lower(each, tmp_path).launches[-1].kernel.functions)


def test_a_long_chain_is_split_to_fit_an_adrenos_arguments(tmp_path):
    body = " ".join(f"x{i + 1} = Add(x{i}, w{i})" for i in range(200))
    weights = {f"w{i}": weight(3, 1, 5) for i in range(200)}
    launches = lower(case(f"{body} y = Neg(x200)", x0=(3, 4, 5), **weights), tmp_path).launches
    counts = [sum(1 + isinstance(x, Tensor) for x in each.arguments) for each in launches]
    assert max(counts) <= 128
    assert len(launches) < 30


def test_the_arena_is_reused_but_never_within_a_launch(tmp_path):
    body = " ".join(f"x{i + 1} = MatMul(x{i}, x0)" for i in range(50))
    program = lower(case(f"{body} y = Neg(x50)", x0=(16, 16)), tmp_path)
    assert (len(program.launches), program.arena_size) == (50, 3 * 1024)
    for launch in program.launches:
        buffers = {each.buffer for each in launch.arguments if isinstance(each, Tensor)}
        assert all(
            abs(program.offsets[a] - program.offsets[b]) >= 1024
            for a, b in combinations(buffers, 2)
        )


def test_half_precision_narrows_the_factors_and_not_the_residual(tmp_path):
    each = case("r = Relu(x) p = MatMul(r, w) y = Add(p, r)", x=(4, 8), w=weight(8, 8))
    _, product = lower(each, tmp_path, Target(half=True)).launches
    types = [x.dtype for x in product.arguments if isinstance(x, Tensor)]
    assert types == [HALF, HALF, FLOAT, FLOAT]


def test_names_from_the_model_never_reach_kernel_text(tmp_path):
    each = case("Gather(x, i)", x=(4,), i=np.array([1]))
    each.model.graph.node[0].name = "*/ not_code /*"
    program = lower(each, tmp_path)
    assert "not_code" in program.faults[0]
    assert "not_code" not in repr([launch.kernel for launch in program.launches])


def test_a_reshape_is_a_view_wherever_numpys_is():
    random = np.random.default_rng(0)
    array = np.arange(2 * 3 * 4 * 6).reshape(2, 3, 4, 6)
    for _ in range(300):
        order, step = random.permutation(4), int(random.choice([1, 1, -1, 2]))
        ours = Tensor.constant(array).permute(order)
        ours = ours.select(0, range(ours.shape[0])[::step])
        theirs = array.transpose(order)[::step]
        divisor = int(random.choice([n for n in range(1, 49) if ours.size % n == 0]))
        shape = divisor, 1, ours.size // divisor
        view, expected = ours.try_reshape(shape), theirs.reshape(shape)
        assert (view is not None) == np.shares_memory(expected, array)
        if view:
            np.testing.assert_array_equal(view.values(), expected)


def test_arithmetic_on_shapes_refuses_tensors_that_do_not_fit(tmp_path):
    each = case(
        """a = Shape(x)  b = Shape(z)  c = ConstantOfShape(a)  d = ConstantOfShape(b)
        joined = Concat<axis=1>(c, d)  total = ReduceSum(z)  y = Add(joined, total)""",
        x=(0, 5),
        z=(2, 2),
    )
    with pytest.raises(ValueError, match="Concat node 'joined'"):
        lower(each, tmp_path)
