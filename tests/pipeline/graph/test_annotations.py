"""A part knows enough of its shapes to load and to be fused, and believes nothing that is stale."""

from contextlib import closing

import numpy as np
import pytest

from stageline.pipeline.core.ort import profile_kernels
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.graph.split import cut_out, save_part
from tests.support.backends import GPU_KINDS, Loaded
from tests.support.models import assert_same, floats, reference
from tests.support.parts import at_every_cut

IMAGE = {"x": floats(1, 2, 4, 6)}
SIZES = """s = Shape(x)  nc = Slice(s, zero, two)  h = Gather(s, at)  twice = Add(h, h)
    side = Unsqueeze(twice, zero)  small = Neg(x)"""
RESIZE = 'sizes = Concat<axis=0>(nc, side, side)  {} = Resize<mode="cubic">(small, "", "", sizes)'
NUMBERS = {"zero": [0], "two": [2], "at": 2}

RESIZING = {
    "sizes from shapes": f"g (float[N,2,H,W] x) => (y) {{ {SIZES} {RESIZE.format('y')} }}",
    "in a branch": f"""g (float[N,2,H,W] x) => (y) {{ {SIZES}  c = Cast<to=9>(h)
        y = If(c) <then_branch = t () => (float[?,?,?,?] p) {{ {RESIZE.format("p")} }},
                   else_branch = e () => (float[?,?,?,?] q) {{ q = Abs(small) }}> }}""",
    "a length that only an annotation gives": """g (float[N,2,H,W] x) => (y) <int64[4] sizes> {
        s = Shape(x)  keep = Cast<to=9>(s)  sizes = Compress(s, keep)  small = Neg(x)
        y = Resize(small, "", "", sizes) }""",
}


@pytest.mark.parametrize("name", RESIZING)
def test_a_resize_with_computed_sizes_loads_at_every_cut(model, name):
    path = model(RESIZING[name], **NUMBERS)
    for outputs in at_every_cut(path, IMAGE):
        assert_same(outputs, reference(path, IMAGE))


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_it_also_loads_where_a_gpu_leaves_it_to_the_cpu(model, kind):
    text = RESIZING["sizes from shapes"].replace("float", "uint8").replace("cubic", "linear")
    path = model(text.replace("Neg(x)", "Transpose<perm=[0,1,3,2]>(x)"), **NUMBERS)
    request = {"x": np.arange(48, dtype=np.uint8).reshape(1, 2, 4, 6)}
    with closing(Loaded(kind, path)) as stage:
        assert_same(stage(request), reference(path, request))


def test_a_contrib_operator_that_computes_with_sizes_loads_at_every_cut(model):
    path = model(
        """g (float[N,S,32] x) => (y) { a = Neg(x)
        b, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            a, "", "", "", "", last, total)
        y = MatMul(b, w) }""",
        w=floats(16, 4),
        last=np.int32([2]),
        total=np.int32(3),
    )
    request = {"x": floats(1, 3, 32)}
    for outputs in at_every_cut(path, request):
        assert_same(outputs, reference(path, request))


def test_a_size_that_is_inferred_wrongly_refuses_nothing(model):
    pool = "MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>"  # 3 long, and not 4
    path = model(
        f"""g (float[1,1,5] x) => (y) {{ a = {pool}(x)  s = Shape(x)  sizes = Min(s, most)
        b = Neg(a)  y = Resize(b, "", "", sizes) }}""",
        most=[3],
    )
    for outputs in at_every_cut(path, {"x": np.float32([[[1, 2, 3, 4, 5]]])}):
        assert_same(outputs, [np.float32([[[-1, -3, -5]]])])


def uncut(path):
    model = load_model(str(path))
    graph = model.graph
    return save_part(graph, cut_out(graph, graph.nodes, model.specs), path.with_name("uncut")).path


@pytest.mark.parametrize(
    ("annotations", "body"),
    [
        ("float[N,rows,8] a", "a = Concat<axis=1>(x, x)  b = Sin(a)"),
        (
            "float[N,S,8] b",
            """a = Sin(x)  s = Shape<end=1>(x)  to = Concat<axis=0>(s, rest)
            f = Flatten(a)  b = Reshape(f, to)""",
        ),
    ],
)
def test_one_stage_has_the_fusions_that_need_the_names_of_sizes(model, annotations, body):
    path = model(
        f"""g (float[N,S,8] x) => (y) <{annotations}> {{
        {body}  m = MatMul(b, w)  sum = Add(a, m)  y = LayerNormalization(sum, scale, scale) }}""",
        w=floats(8, 8),
        scale=floats(8),
        rest=[-1, 8],
    )
    request = {"x": floats(2, 3, 8)}
    whole, ours = ([k.name for k in profile_kernels(str(p), request)] for p in (path, uncut(path)))
    assert any("SkipLayerNorm" in name for name in whole)
    assert any("SkipLayerNorm" in name for name in ours)
    assert_same(reference(uncut(path), request), reference(path, request), 0)


@pytest.mark.parametrize(
    "stale", ["float[1,3]", "float[N,3]", "float[N]", "float[k,k]", "int8[?,3]"]
)
@pytest.mark.parametrize("doubled", ["Concat<axis=0>(b, b)", "Tile(b, times)"])
def test_stale_annotations_are_harmless(model, stale, doubled):
    path = model(
        f"""g (float[N,3] x) => (y, s) <{stale} a, {stale} c, {stale} d> {{
        n = Neg(x)  b = Abs(n)  a = {doubled}  c = Neg(a)  d = Abs(c)
        y = Neg(d)  s = Shape(c) }}""",
        times=[2, 1],
    )
    request = {"x": floats(4, 3)}
    expected = [np.tile(-abs(request["x"]), (2, 1)), np.array([8, 3])]
    for outputs in [reference(uncut(path), request), *at_every_cut(path, request)]:
        assert_same(outputs, expected)
