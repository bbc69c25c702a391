"""What every back end has to do alike."""

from contextlib import ExitStack, closing

import numpy as np
import onnx
import pytest

from examples import resnet
from tests.support.backends import GPU_KINDS, STANDIN, Loaded
from tests.support.models import assert_same, floats, reference
from tests.support.observe import metric

DOUBLE = "double_it (float[N] x) => (float[N] y) { y = Add(x, x) }"


@pytest.fixture(params=["cpu", *GPU_KINDS])
def load(request):
    with ExitStack() as stack:
        yield lambda path, **options: stack.enter_context(
            closing(Loaded(request.param, path, **options))
        )


def test_each_replay_reads_its_own_input(load, model):
    stage = load(model(DOUBLE))
    for seed in 1, 2, 1, 3:
        x = floats(5, seed=seed)
        assert_same(stage({"x": x}), [x + x])
    assert stage.modes == ["capture", "replay", "replay", "replay"]


def test_a_capture_survives_larger_ones(load, model):
    stage = load(model(DOUBLE))
    for size in 1, 8, 50_000, 0, 1, 8, 0:
        assert_same(stage({"x": floats(size)}), [floats(size) * 2])
    assert stage.modes == ["capture"] * 4 + ["replay"] * 3


def test_the_least_recently_used_capture_is_dropped(load, model, monkeypatch):
    monkeypatch.setattr("stageline.pipeline.stages.captures.MAX_CAPTURES", 8)
    stage = load(model(DOUBLE))
    for size in [*range(1, 9), 1, 1000, 1, 2]:
        assert_same(stage({"x": floats(size)}), [floats(size) * 2])
    assert stage.modes[-4:] == ["replay", "capture", "replay", "capture"]


def test_capture_can_be_turned_off(load, model):
    stage = load(model(DOUBLE), capture=False)
    for seed in 1, 2:
        assert_same(stage({"x": floats(5, seed=seed)}), [floats(5, seed=seed) * 2])
    assert (stage.modes, stage.stage.replay) == (["eager", "eager"], "none")


def test_values_that_steer_shapes_are_not_replayed_stale(load, model):
    path = model(
        """g (float[6] x, int64[2] shape, int64[1] start) => (float[?,?] y, float[?] z)
        <int64[1] two = {2}> {
        y = Reshape(x, shape)  end = Add(start, two)  z = Slice(x, start, end) }"""
    )
    stage = load(path)
    for shape, start in ([2, 3], 0), ([2, 3], 3), ([3, 2], 3), ([2, 3], 5), ([2, 3], 0):
        feeds = {"x": floats(6, seed=start), "shape": np.array(shape), "start": np.array([start])}
        assert_same(stage(feeds), reference(path, feeds))


def test_a_bad_index_fails_that_run_only(load, model):
    stage = load(model("g (int64[2] i) => (float[2] y) { y = Gather(w, i) }", w=floats(4)))
    for bad in 4, -5, 2**40:
        with pytest.raises(Exception, match=r"out of (data )?bounds"):
            stage({"i": np.array([0, bad])})
        assert_same(stage({"i": np.array([3, -4])}), [floats(4)[[3, 0]]])
    assert stage.modes == ["capture", "replay", "replay"]


@pytest.mark.opencl
def test_opencl_loops_over_bound_kernels_where_there_are_no_command_buffers(model, monkeypatch):
    monkeypatch.setattr("stageline.pipeline.stages.opencl.command_buffer._REVISIONS", range(0))
    with closing(Loaded("opencl", model(DOUBLE))) as stage:
        for seed in 1, 2:
            assert_same(stage({"x": floats(5, seed=seed)}), [floats(5, seed=seed) * 2])
    assert (stage.modes, stage.stage.replay) == (["capture", "replay"], "bound")


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_a_replay_launches_no_kernel_by_itself(kind, model):
    with closing(Loaded(kind, model(DOUBLE))) as stage:
        if stage.stage.replay == "bound":
            pytest.skip("this driver has no command buffers")
        stage({"x": floats(5)})
        (loaded, runner), *_ = stage.stage.segments[0]._captures._captures.values()
        runner.kept_alive, loaded.job.commands[:] = loaded.job.commands[:], [None]
        assert_same(stage({"x": floats(5, seed=1)}), [floats(5, seed=1) * 2])


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_a_failed_recording_is_announced_and_leaves_the_stage_usable(kind, model, caplog):
    with closing(Loaded(kind, model(DOUBLE))) as stage:
        stage.gpu.driver.recorders = lambda job: {"broken": lambda: 1 / 0}
        for seed in 1, 2:
            assert_same(stage({"x": floats(5, seed=seed)}), [floats(5, seed=seed) * 2])
    assert "cannot record" in caplog.text


def small_resnet(path):
    shapes = {"conv1": (8, 3, 7, 7), "fc": (1000, 16)}
    shapes |= {"layer1.0.conv1": (8, 8, 3, 3), "layer1.0.conv2": (8, 8, 3, 3)}
    shapes |= {"layer2.0.conv1": (16, 8, 3, 3), "layer2.0.conv2": (16, 16, 3, 3)}
    shapes |= {"layer2.0.downsample.0": (16, 8, 1, 1)}
    weights = {f"{name}.weight": floats(*shape) / 5 for name, shape in shapes.items()}
    for name, shape in shapes.items():
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        for key in "weight", "bias", "running_mean", "running_var":
            weights.setdefault(f"{norm}.{key}", np.abs(floats(shape[0])) + 0.5)
    model = resnet.build(weights)
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_value = 32
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_two_stages_share_one_gpu_behind_a_cpu_stage(kind, start, tmp_path, monkeypatch):
    if kind == "cuda-standin":
        monkeypatch.syspath_prepend(STANDIN)  # workers take our path
        kind = "cuda"
    path = small_resnet(tmp_path / "resnet.onnx")
    stages = [{"until": "relu"}, {"device": kind, "until": "layer1.0"}, {"device": kind}]
    pipeline = start({"model": path, "stages": stages})
    requests = [{"data": floats(1 + seed % 2, 3, 32, 32, seed=seed)} for seed in range(4)]
    for request, result in zip(requests, pipeline.stream(requests), strict=True):
        assert_same(result, reference(path, request), 1e-4)
    assert metric(pipeline.metrics(), "stage_runs_total", stage="stage2", mode="replay") == 3
    assert pipeline.describe()["stages"][2]["device"] == f"{kind}:0"
