import time

import numpy as np
import pytest

from stageline.pipeline import ConfigError, InputError, PipelineFull, StageError
from tests.support.models import assert_same, floats, lookup_config, reference
from tests.support.observe import metric, paused, pids, runs
from tests.support.rows import GATHER, TABLE, assert_no_rows_mix, queue_up
from tests.support.serving import stageline, write_config


@pytest.fixture
def lookup(start, tmp_path):
    return lambda **keys: start(lookup_config(tmp_path, batching=keys))


def test_waiting_requests_are_joined_and_each_gets_its_own_rows(lookup):
    pipeline = lookup(max_size=4, max_wait="1h")
    queue_up(pipeline, *({"i": i} for i in ([0], [1, 2], [3], [4, 5, 6], [7])))
    results = [pipeline.get_output()[0].tolist() for _ in range(5)]
    assert results == [[10], [20, 30], [40], [50, 60, 70], [80]]
    assert runs(pipeline, "add") == 2
    assert metric(pipeline.metrics(), "stage_seconds_count", stage="add", phase="compute") == 5


def test_a_lone_request_waits_for_others_only_as_long_as_allowed(lookup):
    assert lookup(max_size=4).infer({"i": [1]}, timeout=30)[0] == 20
    patient = lookup(max_size=4, max_wait="300ms")
    started = time.monotonic()
    assert patient.infer({"i": [1]}, timeout=30)[0] == 20
    assert time.monotonic() - started >= 0.3


def test_requests_join_while_the_pipeline_is_busy_with_no_wait_allowed(lookup):
    pipeline = lookup(max_size=8)
    with paused(pids(pipeline)[0]):
        queue_up(pipeline, *({"i": [i]} for i in range(17)))
    assert [pipeline.get_output()[0][0] for _ in range(17)] == list(range(10, 180, 10))
    assert runs(pipeline, "add") == 3


def test_a_large_request_is_cut_into_micro_batches_and_counted_once(lookup):
    pipeline = lookup(max_size=4)
    assert pipeline.infer({"i": np.arange(101)})[0].tolist() == list(range(10, 1020, 10))
    assert runs(pipeline, "look") == 26
    assert metric(pipeline.metrics(), "stage_seconds_count", stage="look", phase="wait") == 1
    assert pipeline.infer({"i": np.arange(0)})[0].shape == (0,)


def test_one_bad_request_in_a_batch_fails_alone(lookup):
    pipeline = lookup(max_size=4, max_wait="1h")
    queue_up(pipeline, *({"i": i} for i in ([1], [5000], [2, 3], [*range(11), 5000])))
    assert pipeline.get_output()[0] == 20
    with pytest.raises(StageError, match="stage 'look'"):
        pipeline.get_output()
    assert pipeline.get_output()[0].tolist() == [30, 40]
    with pytest.raises(StageError):
        pipeline.get_output()


def test_the_batcher_is_bounded_and_a_stop_flushes_it(lookup):
    pipeline = lookup(max_size=2, max_wait="1h")
    pipeline.set_input("i", [1])
    accepted = 0
    with paused(pids(pipeline)[0]), pytest.raises(PipelineFull):
        for accepted in range(100):  # noqa: B007
            pipeline.run(timeout=0.5)
    assert accepted == 2 * (1 + 4 + 4)  # running, queued before the stage, and in the batcher
    pipeline.run()
    pipeline.stop()
    assert [pipeline.get_output()[0] for _ in range(accepted + 1)] == [20] * (accepted + 1)


def test_mixed_shapes_failures_and_timeouts_from_many_threads_never_mix_rows(start, model):
    path = model(GATHER, w=TABLE)
    stages = [{"until": "z", "replicas": 2}, {}]
    pipeline = start({"model": path, "stages": stages, "batching": {"max_size": 5}})
    assert_no_rows_mix(pipeline, 1500, timeout=0.001)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(float[N,4] x) => (y) { y = Softmax<axis=0>(x) }", "Softmax node 'y' works along"),
        (
            "(int64[N,9] x) => (y) { m = ReduceMax<axes=[0]>(x) y = Sub(x, m) }",
            "ReduceMax node 'm' makes one result out of all rows",
        ),
        (
            "(float[N,4] x) => (y) <float far = {1e30}>"
            "{ m = ReduceMax(x) big = Greater(m, far) n = Neg(x) y = Where(big, n, x) }",
            "ReduceMax",
        ),
        ("(float[N,4] x) => (y) { y = Transpose(x) }", r"'y' is \[4, 1\] for one row"),
        ("(float[1,4] x) => (y) { y = Neg(x) }", "no first axis that can vary"),
    ],
)
def test_a_model_whose_rows_depend_on_each_other_is_refused(start, model, text, reason):
    with pytest.raises(ConfigError, match=f"`batching` needs rows that are independent.*{reason}"):
        start({"model": model(f"g {text}"), "batching": {"max_size": 4}})


def function(folder, body, name="f"):
    (folder / f"{name}.py").write_text(f"import numpy as np\ndef f(x): return {{'y': {body}}}")
    return {"python": f"{folder}/{name}.py:f"}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("(x + x.mean(0)).argmax(1)", "'y' changes with the other rows"),
        ("x + x.mean(0) + [0, 0, 0, -1e9]", "'y' changes with the other rows"),
        ("x + x.mean(0) + np.random.normal(0, 0.01, x.shape)", "'y' changes with the other rows"),
        ("np.log(x) - np.log(x).mean()", "'y' changes with the other rows"),
        ("x / max(1, abs(x).max() / 1e4)", "'y' changes with the other rows"),
        ("np.c_[x, np.log(-abs(x) - 1) + x.mean()]", "'y' lacks finite values.*`sample`"),
    ],
)
def test_the_run_decides_for_a_python_stage(start, tmp_path, body, reason):
    sample = {"x": [[-1.0, 0.5, 0.4, 0.2]]}
    with pytest.raises(ConfigError, match=reason):
        start({"stages": [function(tmp_path, body)], "sample": sample, "batching": {}})


def test_a_model_after_a_python_stage_is_read_along_the_axis_that_it_gets(start, model, tmp_path):
    def config(axis):
        body = f"m = ReduceMax<axes=[{axis}]>(y) c = Max(m, far) a = Add(y, c) z = Transpose(a)"
        path = model(f"g (float[A,B] y) => (z) <float far = {{1e30}}> {{ {body} }}")
        stages = [function(tmp_path, "x.T"), {"model": path}]
        return {"stages": stages, "sample": {"x": [[1.0, 2.0]]}, "batching": {}}

    assert start(config(0)).infer({"x": floats(5, 2)})[0].shape == (5, 2)
    with pytest.raises(ConfigError, match="ReduceMax"):
        start(config(1))


def test_a_sample_that_gives_nan_is_helped_out_or_asked_for(start, model):
    path = model("g (float[N,64] x) => (y) { a = Log(x) y = ReduceMean<axes=[1]>(a) }")
    pipeline = start({"model": path, "batching": {}})
    assert pipeline.infer({"x": np.ones((2, 64))})[0].tolist() == [[0], [0]]
    path = model("g (float[N,4] x) => (y) { a = Sub(x, far) y = Log(a) }", far=np.float32(1e3))
    with pytest.raises(ConfigError, match=r"'y' lacks finite values.*`sample`"):
        start({"model": path, "batching": {}})


def test_a_guess_that_the_model_refuses_is_blamed_on_the_sample(start, model):
    path = model("g (int64[N] i) => (y) { y = Gather(w, i) }", w=floats(1, 3))
    with pytest.raises(ConfigError, match=r"a row of the sample fails.*give a `sample`"):
        start({"model": path, "batching": {}})


def test_a_tolerance_accepts_effects_up_to_its_size(start, model):
    body = "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"
    path = model(f"g (float[N,64] x) => (y) {{ {body} }}")
    with pytest.raises(ConfigError, match=r"DynamicQuantizeLinear.*`batching.tolerance`"):
        start({"model": path, "batching": {}})
    with pytest.raises(ConfigError, match=r"where 0\.001 is allowed"):
        start({"model": path, "batching": {"tolerance": 0.001}})
    pipeline = start({"model": path, "batching": {"tolerance": 0.05}})
    assert_same(pipeline.infer({"x": floats(3, 64)}), [floats(3, 64)], 0.05)


def test_coupling_is_found_across_a_cut_in_a_bundle_and_on_a_worker(
    start, model, tmp_path, serve_worker
):
    body = "t = Transpose(x) m = ReduceMax<axes=[1]>(t) c = Max(m, far) a = Add(t, c)"
    path = model(f"g (float[N,4] x) => (y) {{ {body} y = Transpose(a) }}", far=np.float32(1e30))
    config = {"model": str(path), "stages": [{"until": "t"}, {}]}
    bundle = tmp_path / "p.stageline"
    assert stageline("build", write_config(tmp_path, config), "-o", bundle).returncode == 0
    with pytest.raises(ConfigError, match="ReduceMax"):
        start({"model": bundle, "batching": {}})
    with pytest.raises(ConfigError, match="ReduceMax"):
        start(serve_worker().hosting(config, 1) | {"batching": {}})


def test_a_random_model_may_be_batched(start, model):
    path = model("g (float[N,4] x) => (y) { y = RandomNormalLike(x) }")
    pipeline = start({"model": path, "batching": {"max_size": 4}})
    assert (
        pipeline.infer({"x": floats(9, 4)})[0].shape
        == reference(path, {"x": floats(9, 4)})[0].shape
    )


def test_a_request_with_no_first_axis_runs_as_it_is(start, model):
    pipeline = start({"model": model("g (float[] x) => (y) { y = Neg(x) }"), "batching": {}})
    assert pipeline.infer({"x": 2.0})[0] == -2


def test_micro_batches_that_cannot_be_joined_fail_their_request_alone(start, tmp_path):
    (tmp_path / "pad.py").write_text(
        "def pad(text): return {'y': [[0] * (1 + max(map(len, text)) // 64)] * len(text)}"
    )
    stages, batching = [{"python": f"{tmp_path}/pad.py:pad"}], {"max_size": 4, "max_wait": "1h"}
    pipeline = start({"stages": stages, "sample": {"text": ["a"]}, "batching": batching})
    items = [{"text": ["a"] * 5}, {"text": ["b" * 100] * 3}]
    failed, result = pipeline.stream(items, return_errors=True)
    assert "rows of different shapes, [[1], [2]]" in str(failed) and result[0].shape == (3, 2)


def test_a_full_batch_passes_another_shape_and_a_huge_request_takes_turns(start, model):
    path = model("g (float[N,K] x) => (y) { y = Neg(x) }")
    pipeline = start({"model": path, "batching": {"max_size": 4, "max_wait": "1h"}})
    for shape in (1, 3), (200_000, 2):
        pipeline.set_input("x", np.ones(shape, "f"))
        pipeline.run()
    assert pipeline.infer({"x": np.ones((4, 5), "f")}, timeout=30)[0].shape == (4, 5)
    assert metric(pipeline.metrics(), "requests_in_flight") == 2
    with pytest.raises(InputError, match="16,000,000 rows, and the limit is 65,536 batches of 4"):
        pipeline.infer({"x": np.ones((16_000_000, 0), "f")})


def test_an_index_that_can_reach_another_row_is_refused(start, model):
    """The last token of each row, which for a mask of zeros is the last of the row before."""
    path = model(
        """g (float[N,T,4] x, int64[N,T] mask) => (y)
        <int64 o = {0}, int64 i = {1}, int64[1] a = {1}>
        { s = Shape(x) n = Gather(s, o) t = Gather(s, i) r = Range(o, n, i) starts = Mul(r, t)
          sums = ReduceSum<keepdims=0>(mask, a) last = Sub(sums, i) at = Add(last, starts)
          flat = Flatten<axis=2>(x) y = Gather(flat, at) }"""
    )
    with pytest.raises(ConfigError, match="'y' changes with the other rows"):
        start({"model": path, "batching": {}})
