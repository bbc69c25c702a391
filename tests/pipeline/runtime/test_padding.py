import numpy as np
import pytest

from stageline.pipeline import ConfigError
from tests.support.models import assert_same, floats, reference
from tests.support.observe import metric
from tests.support.rows import WAITS

PAD = {"ids": 0, "mask": 0}
ENDS = "g (int64[N,L] ids, int64[N,L] mask) => ({}) <int64[1] a = {{1}}, int64[1] b = {{2}}>"
EMBED = "e = Gather(w, ids) f = Cast<to=1>(mask) m = Unsqueeze(f, b) h = Mul(e, m)"
MASKED = "s = ReduceSum<keepdims=0>(h, a)"


@pytest.fixture
def encoder(model):
    return lambda outputs, body: model(
        f"{ENDS.format(outputs)} {{ {EMBED} {body} }}", w=floats(20, 6)
    )


def sentence(length, rows=1):
    ids = np.random.default_rng(length).integers(1, 20, (rows, length))
    return {"ids": ids, "mask": np.ones_like(ids)}


@pytest.mark.parametrize("where", ["stage", "pipeline"])
def test_unequal_lengths_share_a_batch_and_each_result_has_its_own_size(start, encoder, where):
    path = encoder("s, e, pairs", f"{MASKED} t = Transpose<perm=[0,2,1]>(h) pairs = MatMul(h, t)")
    keys = {"batching": WAITS | {"pad": PAD}}
    pipeline = start({"model": path} | ({"stages": [keys]} if where == "stage" else keys))
    asked = [sentence(5), sentence(7, rows=2), sentence(6)]
    for each, result in zip(asked, pipeline.stream(asked), strict=True):
        assert_same(result, reference(path, each))
    assert metric(pipeline.metrics(), "stage_runs_total") == 1


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "y = ReduceMean<axes=[1]>(h)",
            "changes output 'y', from the ReduceMean node 'y' in stage",
        ),
        ("y = Softmax<axis=1>(e)", "from the Softmax node 'y'"),
        ("y = ReduceMax<axes=[1]>(h)", "from the ReduceMax node 'y'"),
        ("n = Neg(a) y = Gather<axis=1>(e, n)", "from the Gather node 'y'"),
        ("p = ReduceMean<axes=[1]>(h) y = ArgMax<axis=2>(p)", "result of the ReduceMean node 'p'"),
        (
            "t = Transpose<perm=[0,2,1]>(h) y = MaxPool<kernel_shape=[2], strides=[2]>(t)",
            "cut back",
        ),
    ],
)
def test_padding_that_would_change_a_result_is_refused_with_the_node(start, encoder, body, reason):
    with pytest.raises(ConfigError, match=f"`batching.pad` must not change a result.*{reason}"):
        start({"model": encoder("y", body), "batching": {"pad": PAD}})


@pytest.mark.parametrize("operator", ["ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_fill_that_the_sample_happens_to_hide_is_found(start, model, operator, sign):
    path = model(f"g (float[N,L] x) => (y) {{ y = {operator}<axes=[1]>(x) }}")
    config = {"model": path, "sample": {"x": [[sign * 5.0, sign * 6.0]]}}
    with pytest.raises(ConfigError, match=operator):
        start(config | {"batching": {"pad": {"x": 0}}})


def test_a_fill_that_no_value_can_pass_is_accepted(start, model):
    path = model("g (float[N,L] x) => (y) { y = ReduceMax<axes=[1]>(x) }")
    pipeline = start({"model": path, "batching": WAITS | {"max_size": 2, "pad": {"x": "-.inf"}}})
    results = pipeline.stream([{"x": [[-3.0]]}, {"x": [[-2.0, -1.0]]}])
    assert [each[0].item() for each in results] == [-3, -1]


@pytest.mark.parametrize(
    ("pad", "reason"),
    [
        ({"ids": 0}, "'mask' is as long as 'ids'.*add it to `pad`"),
        ({"idz": 0}, "did you mean 'ids'"),
        ({"ids": 0.5, "mask": 0}, "int64, which cannot hold 0.5"),
        ({"ids": 0, "mask": 1}, "a mask unlike its padding"),
    ],
)
def test_a_wrong_pad_is_explained(start, encoder, pad, reason):
    with pytest.raises(ConfigError, match=reason):
        start({"model": encoder("s", MASKED), "batching": {"pad": pad}})


def test_a_python_stage_is_padded_only_along_the_axes_that_bear_it(start, tmp_path):
    (tmp_path / "f.py").write_text("def f(x): return {'y': x.mean(2).sum(1)}")
    stage = {"python": f"{tmp_path}/f.py:f", "batching": WAITS | {"max_size": 2, "pad": {"x": 0}}}
    pipeline = start({"stages": [stage], "sample": {"x": floats(1, 4, 3)}})
    asked = [floats(1, *shape) for shape in ((4, 3), (4, 2), (5, 3), (3, 2))]
    for x, result in zip(asked, pipeline.stream({"x": x} for x in asked), strict=True):
        assert_same(result, [x.mean(2).sum(1)])
    assert metric(pipeline.metrics(), "stage_runs_total") == 2


def test_a_stage_that_cuts_its_input_short_is_padded_only_below_that(start, tmp_path):
    (tmp_path / "f.py").write_text("def f(x): return {'y': x[:, :50]}")
    stage = {"python": f"{tmp_path}/f.py:f", "batching": WAITS | {"max_size": 2, "pad": {"x": 0}}}
    pipeline = start({"stages": [stage], "sample": {"x": floats(1, 4)}})
    asked = [floats(1, length) for length in (20, 30, 45, 60, 45, 60)]
    for x, result in zip(asked, pipeline.stream({"x": x} for x in asked), strict=True):
        assert_same(result, [x[:, :50]])


@pytest.mark.opencl
@pytest.mark.usefixtures("unoptimized")
def test_a_gpu_stage_rounds_lengths_up_unless_that_fails(start, model):
    body = "s = Shape<start=1>(x) p = Slice(w, o, s) y = Add(x, p)"
    path = model(f"g (float[N,L] x) => (y) <int64[1] o = {{0}}> {{ {body} }}", w=floats(20))
    stages = [{"device": "opencl", "batching": {"max_size": 1, "pad": {"x": 0}}}]
    pipeline = start({"model": path, "stages": stages, "shapes": {"x": [1, 2]}})
    for length in *range(5, 17), 19:
        x = floats(1, length)
        assert_same(pipeline.infer({"x": x}), [x + floats(20)[:length]])
    assert metric(pipeline.metrics(), "stage_runs_total", mode="replay") == 12
