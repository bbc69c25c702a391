from itertools import combinations

import onnx

from stageline.pipeline.kernels.lowering import Lowering
from tests.models import floats

BLOCK = """block (float[B,L,8] x) => (y) {
    q = MatMul(x, w)  t = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, t)  p = Softmax(s)
    m = MatMul(p, x)  y = Add(m, x)
}"""


def test_a_new_shape_needs_no_new_kernel_and_no_new_copy_of_the_weights(model):
    lowering = Lowering(str(model(BLOCK, w=floats(8, 8))))
    programs = [lowering.lower([floats(batch, length, 8)]) for batch, length in [(2, 5), (9, 70)]]
    sources, weights = set(), set()
    for program in programs:
        sources.add(tuple(launch.source for launch in program.launches))
        weights.add(program.launches[0].arguments[2].buffer)
    assert len(sources) == len(weights) == 1
    assert weights.pop().data.shape == (8, 8)


def test_the_arena_is_reused_but_never_within_a_launch(model):
    body = " ".join(f"x{i + 1} = Add(x{i}, x0)" for i in range(50))
    path = model(f"chain (float[256] x0) => (x50) {{ {body} }}")
    program = Lowering(str(path)).lower([floats(256)])
    assert program.arena_size == 3 * 1024
    for launch in program.launches:
        starts = [program.offsets[buffer] for buffer in {t.buffer for t in launch.arguments[:3]}]
        assert all(abs(a - b) >= 1024 for a, b in combinations(starts, 2))


def test_names_from_the_model_never_reach_kernel_text(model):
    path = model("g (float[4] x, int64[1] i) => (y) { y = Gather(x, i) }")
    proto = onnx.load(path)
    proto.graph.node[0].name = "*/ not_code /*"
    onnx.save(proto, path)
    program = Lowering(str(path)).lower([floats(4), floats(1).astype("int64")])
    assert "not_code" in program.faults[0]
    assert "not_code" not in program.launches[0].source
