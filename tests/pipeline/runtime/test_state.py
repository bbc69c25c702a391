import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from stageline.pipeline import (
    InputError,
    PipelineFull,
    PipelineStopped,
    SequenceExpired,
    StageError,
)
from stageline.pipeline.runtime import state
from stageline.pipeline.worker.slot import Slot
from tests.support.decoders import STATE, cut, state_loop, write_growing, write_recurrent
from tests.support.models import floats
from tests.support.observe import alive, eventually, metric, paused, pids

CHECK = """
def check(y):
    assert abs(y).max() <= 1, "no number"
    return {"z": y}
"""


def config_of(path, *stages, **settings):
    return {"model": str(path), "state": STATE | settings, "stages": [*stages] or [{}]}


def inputs(count, rows=1, seed=0):
    return list(floats(count, rows, 8, seed=seed))


def close(results, right):
    np.testing.assert_allclose([result[0] for result in results], right, atol=1e-4)


def test_many_sequences_share_stages_replicas_and_a_host_through_kills(
    start, serve_worker, tmp_path
):
    path = write_recurrent(tmp_path / "model.onnx")
    stages = {"until": cut(0), "replicas": 2}, {"until": "next_h.1"}, {}
    pipeline = start(serve_worker().hosting(config_of(path, *stages), 2))
    described, victims = pipeline.describe(), pids(pipeline)
    assert [each["name"] for each in described["inputs"] + described["outputs"]] == ["x", "y"]

    def run(n):
        xs, results = inputs(30, rows=1 + n % 2, seed=n), []
        with pipeline.sequence() as sequence:
            for i, result in enumerate(sequence.stream({"x": x} for x in xs)):
                results.append(result)
                if n < 4 and i == 5 * n + 3:
                    os.kill(victims[n], signal.SIGKILL)
        assert results[0].keys() == ["y"]
        close(results, state_loop(path, xs))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, range(12)))
    eventually(lambda: metric(pipeline.metrics(), "worker_restarts_total") == 4)
    text = pipeline.metrics()
    assert metric(text, "requests_total") == metric(text, "requests_total", status="ok") == 360
    eventually(lambda: metric(pipeline.metrics(), "sequences") == 0)
    eventually(lambda: metric(pipeline.metrics(), "state_bytes") == 0)  # in stand-ins too
    pipeline.stop()


def test_a_large_state_stays_in_its_stage_and_is_rebuilt_from_a_bounded_log(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(state, "_MAX_LOG", 20)
    path, xs = write_growing(tmp_path / "model.onnx"), inputs(120, rows=64)
    pipeline, moved, trim = start(config_of(path, {"until": cut(0)}, {})), [], Slot.bytes_of
    monkeypatch.setattr(Slot, "bytes_of", lambda *given: moved.append(trim(*given)) or moved[-1])
    with pipeline.sequence() as sequence:
        results = [sequence.infer({"x": x}) for x in xs[:100]]
        assert sum(size > xs[0].nbytes for size in moved[50:]) <= 3
        assert metric(pipeline.metrics(), "state_bytes", stage="stage1") >= 100 * xs[0].nbytes
        os.kill(pids(pipeline)[1], signal.SIGKILL)
        results += [sequence.infer({"x": x}) for x in xs[100:]]
    close(results, state_loop(path, xs))
    assert 120 < metric(pipeline.metrics(), "stage_runs_total", stage="stage1") <= 140
    eventually(lambda: metric(pipeline.metrics(), "state_bytes") == 0)


def test_a_request_that_fails_or_is_cancelled_leaves_the_state_as_it_was(start, tmp_path):
    path, xs = write_recurrent(tmp_path / "model.onnx"), inputs(4)
    (tmp_path / "f.py").write_text(CHECK)
    stages = {"until": "layers.1.turned"}, {}, {"python": f"{tmp_path}/f.py:check"}
    pipeline = start(config_of(path, *stages, max_sequences=2) | {"sample": {"x": xs[0]}})
    sequence, results = pipeline.sequence(), []
    for x in xs:
        with pytest.raises(StageError, match="no number"):
            sequence.infer({"x": x * np.nan})
        with pytest.raises(InputError, match=r"no input 'h\.0'"):
            sequence.infer({"x": x, "h.0": x})
        with paused(pids(pipeline)[2]), pytest.raises(TimeoutError):
            sequence.infer({"x": -x}, timeout=0.05)
        results.append(sequence.infer({"x": x}))
    close(results, state_loop(path, xs))

    with pytest.raises(InputError, match=r"sequence\(\)"):
        pipeline.infer({"x": xs[0]})
    with pipeline.sequence() as other, pytest.raises(PipelineFull, match=r"state\.max_sequences"):
        pipeline.sequence()
    with pytest.raises(SequenceExpired, match="closed"):
        other.infer({"x": xs[0]})
    for _ in range(3):  # each is dropped without being closed
        close([pipeline.sequence().infer({"x": xs[0]})], state_loop(path, xs[:1]))
    assert pipeline.inspect({"x": xs[0]}, "next_h.0")["next_h.0"].shape == (1, 8)
    pipeline.stop()
    with pytest.raises(PipelineStopped):
        sequence.infer({"x": xs[0]})


def test_a_request_that_kills_its_worker_fails_alone_at_the_second_time(start, tmp_path):
    (tmp_path / "f.py").write_text(
        "import os\ndef f(x, h): return {'y': h[:1] + x, 'next': h + x} if x >= 0 else os._exit(3)"
    )
    config = {"stages": [{"python": f"{tmp_path}/f.py:f"}], "sample": {"x": [1.0]}}
    state = {"tensors": {"h": "next"}, "max_sequences": 2}
    pipeline = start(config | {"shapes": {"h": [20_000]}, "state": state})
    with pipeline.sequence() as killer, pipeline.sequence() as other:
        assert [each.infer({"x": [2.0]})[0] for each in (killer, other) * 2] == [2, 2, 4, 4]
        with pytest.raises(StageError, match="3, for the second time"):
            killer.infer({"x": [-1.0]})
        assert [each.infer({"x": [1.0]})[0] for each in (killer, other)] == [5, 5]
        assert metric(pipeline.metrics(), "worker_restarts_total") == 2
        with paused(*pids(pipeline)):
            with pytest.raises(TimeoutError):
                other.infer({"x": [1.0]}, timeout=0.05)
            other.close()
            successor = pipeline.sequence()  # in the place whose step is still under way
        assert successor.infer({"x": [7.0]})[0] == 7


def test_an_open_sequence_keeps_a_pipeline_from_parking_until_it_expires(start, tmp_path):
    path, xs = write_recurrent(tmp_path / "model.onnx"), inputs(2)
    shutdown = {"idle_timeout": 0.3, "on_idle": "park"}
    pipeline = start(config_of(path, idle_timeout=1.5) | {"shutdown": shutdown})
    sequence = pipeline.sequence()
    sequence.infer({"x": xs[0]})
    (worker,) = pids(pipeline)
    eventually(lambda: not alive(worker))
    with pytest.raises(SequenceExpired, match=r"after 1\.5 s.*state\.idle_timeout"):
        sequence.infer({"x": xs[1]})
    with pipeline.sequence() as fresh:
        close(fresh.stream({"x": x} for x in xs), state_loop(path, xs))


def test_open_sequences_go_on_with_the_old_weights_and_then_expire(start, tmp_path):
    old, new = (write_recurrent(tmp_path / f"{seed}.onnx", seed=seed) for seed in (0, 1))
    weights = {w.name: numpy_helper.to_array(w) for w in onnx.load(new).graph.initializer}
    pipeline, xs = start(config_of(old) | {"shutdown": {"drain_timeout": 6}}), inputs(3)
    early, (worker,) = pipeline.sequence(), pids(pipeline)
    results = [early.infer({"x": xs[0]})]
    pipeline.load_params({name: -array for name, array in weights.items() if array.ndim == 2})
    pipeline.load_params(weights)
    os.kill(worker, signal.SIGKILL)  # its replacement needs the old files
    close([*results, *early.stream({"x": x} for x in xs[1:])], state_loop(old, xs))
    with pipeline.sequence() as late:
        close(late.stream({"x": x} for x in xs), state_loop(new, xs))
    eventually(lambda: metric(pipeline.metrics(), "sequences") == 0)
    with pytest.raises(SequenceExpired, match="old weights"):
        early.infer({"x": xs[0]})
