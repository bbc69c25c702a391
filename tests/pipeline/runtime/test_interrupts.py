"""Callers that are stopped at any line: by Ctrl-C, by a signal handler or by the collector."""

import gc
import itertools
import sys
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from stageline.pipeline import NothingPending, Pipeline, PipelineStopped
from tests.support.observe import eventually, metric, settled

LARGE = np.ones(300_000, np.float32)  # another thread copies this


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    from tests.support.models import write

    text = "g (float[N] x) => (y) { a = Neg(x) y = Add(a, a) }"
    path = write(tmp_path_factory.mktemp("model") / "m.onnx", text)
    return {"model": path, "stages": [{"until": "a"}, {}], "queue": {"depth": 1, "unread": "4MB"}}


@pytest.fixture(scope="module", params=[{}, {"batching": {"max_size": 1024}}])
def pipeline(config, request):
    with Pipeline.from_config(config | request.param) as pipeline:
        yield pipeline


@contextmanager
def at_line(number, action):
    """Does the action before that line of Stageline's on this thread. Gives whether it did."""
    lines, done = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("stageline."):
            return None
        if event == "line" and next(lines) == number:
            done.append(True)
            action()
        return trace

    sys.settrace(trace)
    try:
        yield done
    finally:
        sys.settrace(None)


def ctrl_c():
    raise KeyboardInterrupt


def run_and_fetch(pipeline, x):
    pipeline.set_input("x", x)
    pipeline.run()
    pipeline.get_output()


CALLS = {
    "infer": lambda pipeline, x: pipeline.infer({"x": x}),
    "late": lambda pipeline, x: pipeline.infer({"x": x}, timeout=0),
    "run": run_and_fetch,
    "stream": lambda pipeline, x: list(pipeline.stream([{"x": x}] * 3)),
}


def assert_sound(pipeline):
    with suppress(NothingPending):
        while True:
            assert set(pipeline.get_output()[0]) == {-2}
    assert pipeline.infer({"x": [3.0]}, timeout=30)[0] == -6
    eventually(lambda: settled(pipeline))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("x", [LARGE[:1], LARGE], ids=["small", "large"])
def test_ctrl_c_at_any_line_of_a_call_leaves_the_pipeline_sound(pipeline, call, x):
    x = x[:3000] if pipeline._engine.config.batching else x
    for line in itertools.count():
        with at_line(line, ctrl_c) as done, suppress(KeyboardInterrupt, TimeoutError):
            # In a generator, since a tracer's exception can leave `sys.exc_info()` set.
            next(CALLS[call](pipeline, each) for each in [x])
        assert_sound(pipeline)
        if not done:
            break
    assert line > 40


@pytest.mark.parametrize("in_main", [True, False])
def test_a_stream_may_be_collected_at_any_line_of_another_call(pipeline, in_main):
    def try_every_line():
        for line in itertools.count():
            stream = pipeline.stream(itertools.repeat({"x": [1.0]}))
            next(stream)
            with at_line(line, stream.close) as done:
                results.append(pipeline.infer({"x": [2.0]}, timeout=30)[0][0])
            stream.close()
            if not done:
                return

    results = []
    if in_main:
        try_every_line()
    else:
        (thread := threading.Thread(target=try_every_line, daemon=True)).start()
        thread.join(120)
        assert not thread.is_alive()
    gc.collect()
    assert len(results) > 40 and set(results) == {-4}
    assert_sound(pipeline)


@pytest.mark.parametrize("call", ["infer", "run"])
def test_a_signal_handler_may_wait_for_the_engine_at_any_line(pipeline, call):
    """As `stop` does. Another call stands in for it, since a pipeline stops only once."""
    for line in itertools.count():
        with at_line(line, lambda: pipeline.infer({"x": [5.0]}, timeout=30)) as done:
            CALLS[call](pipeline, [1.0])
        if not done:
            break
    assert line > 40
    assert_sound(pipeline)


def test_a_finalizer_may_stop_the_pipeline_from_within_the_engine(config):
    pipeline = Pipeline.from_config(config)
    pipeline._engine._dispatcher.post(pipeline.stop)
    eventually(lambda: pipeline._engine.ended)
    with pytest.raises(PipelineStopped):
        pipeline.infer({"x": [1.0]})
    assert metric(pipeline.metrics(), "requests_total", status="rejected") == 1


def test_a_caller_goes_on_only_once_its_request_is_wholly_accepted(pipeline, monkeypatch):
    """The engine's thread stands still between giving the id and noting the request."""
    monkeypatch.setattr(pipeline._engine.metrics.admission, "observe", lambda _: time.sleep(0.2))
    pipeline.set_input("x", [1.0])
    pipeline.run(timeout=0.05)
    assert pipeline.get_output()[0] == -2
