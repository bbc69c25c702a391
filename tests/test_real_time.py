"""Streams that keep only their newest item, and deadlines under overload."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from stageline.client import AsyncClient
from stageline.client.latest import RemoteLatestStream
from stageline.pipeline import InputError, PipelineFull, PipelineStopped, StageError
from tests.support.models import lookup_config, ran, tricky_config
from tests.support.observe import counted, eventually, metric, paused, pids


def test_only_the_newest_item_waits_and_the_last_is_never_dropped(connect, tmp_path, monkeypatch):
    pipeline, streams = connect(lookup_config(tmp_path)), []
    make = pipeline._stream
    monkeypatch.setattr(pipeline, "_stream", lambda *a: streams.append(make(*a)) or streams[0])
    first = pids(pipeline)[0]

    def frames():
        frame = np.zeros(1, np.int64)  # a camera's one buffer
        with paused(first):
            yield {"i": frame}
            eventually(lambda: metric(pipeline.metrics(), "requests_in_flight"))
            for i in range(1, 50):
                frame[0] = i
                yield {"i": frame}
                if isinstance(streams[0], RemoteLatestStream):  # what it drops is not counted
                    eventually(lambda: not streams[0]._newest)
                eventually(lambda i=i: counted(pipeline, "dropped") == i - 1)
        frame[0] = 0

    results = list(pipeline.stream(frames(), latest=True))
    assert [(each.index, each[0]) for each in results] == [(0, 10), (49, 500)]
    assert (counted(pipeline, "dropped"), counted(pipeline, "ok")) == (48, 2)


def test_errors_keep_their_places_and_the_sources_own_comes_last(connect, tmp_path):
    pipeline, may_go = connect(lookup_config(tmp_path)), threading.Semaphore(0)

    def frames():
        for item in {"i": [1]}, {"j": [1]}, {"i": [5000]}, {"i": [[1], 2]}, {"i": [2]}:
            may_go.acquire()
            yield item
        raise OSError("the camera is gone")

    answers = []
    may_go.release()
    with pytest.raises(OSError, match="camera"):
        for answer in pipeline.stream(frames(), latest=True, return_errors=True):
            answers.append(answer)
            may_go.release()
    assert [each.index for each in answers] == [0, 1, 2, 3, 4] and answers[4][0] == 30
    assert list(map(type, answers[1:4])) == [InputError, StageError, InputError]
    assert "not an array" in str(answers[3])


class Camera:
    """An endless source, of at most a thousand frames a second."""

    def __init__(self):
        self._count = 0

    def __iter__(self):
        for self._count in itertools.count():
            time.sleep(0.001)
            yield {"i": [self._count % 900]}

    def wait_for(self, frames):
        end = self._count + frames
        eventually(lambda: self._count > end)


def test_results_do_not_pile_up_for_a_caller_that_is_busy(connect, tmp_path):
    pipeline = connect(lookup_config(tmp_path))
    results = pipeline.stream(camera := Camera(), latest=True)
    first = next(results)
    camera.wait_for(300)
    assert counted(pipeline, "ok") < 10
    later = list(itertools.islice(results, 10))
    assert all(each[0] == 10 * (each.index % 900 + 1) for each in [first, *later])
    assert first.index < later[0].index < later[-1].index - 50
    pipeline.stop()
    with pytest.raises(PipelineStopped):
        list(results)


def test_cameras_take_turns_and_are_not_starved_by_a_full_pipeline(start, tmp_path):
    pipeline = start(tricky_config(tmp_path, pace=0.005))
    load = pipeline.stream(itertools.repeat({"x": [0]}))
    next(load)

    def watch(n):
        results = pipeline.stream(({"x": [n]} for _ in Camera()), latest=True)
        return {each[0].item() for each in itertools.islice(results, 5)}

    with ThreadPoolExecutor(4) as threads:
        cameras = [threads.submit(watch, n) for n in range(1, 5)]
        while not all(each.done() for each in cameras):
            next(load)
    assert [each.result() for each in cameras] == [{2}, {4}, {6}, {8}]
    load.close()
    eventually(lambda: not pipeline._engine.busy)


def test_a_fresh_frame_wakes_a_parked_pipeline(start, tmp_path):
    pipeline = start(lookup_config(tmp_path, shutdown={"idle_timeout": 0.1, "on_idle": "park"}))
    eventually(lambda: not pids(pipeline))
    assert [each[0] for each in pipeline.stream([{"i": [1]}], latest=True)] == [20]


def test_an_asynchronous_camera(serve, tmp_path):
    address = serve(lookup_config(tmp_path)).address

    async def frames():
        for i in range(20):
            yield {"i": [i]}

    async def main():
        async with AsyncClient(address) as client:
            results = client.stream(frames(), latest=True, outputs=["y"], max_in_flight=1)
            return [(each.index, each[0]) async for each in results]

    results = asyncio.run(main())
    assert results[-1] == (19, 200) and all(y == 10 * (i + 1) for i, y in results)


def assert_let_in(pipeline, request, right, timeout):
    """On a busy machine, it may then be late."""
    refused = counted(pipeline, "rejected")
    with suppress(TimeoutError):
        assert pipeline.infer(request, timeout=timeout)[0] == right
    assert counted(pipeline, "rejected") == refused


def test_what_cannot_finish_in_time_is_not_let_in_but_an_idle_pipeline_tries(start, tmp_path):
    pipeline = start(tricky_config(tmp_path, pace=0.3))
    pipeline.infer({"x": [1]})
    pipeline.set_input("x", [2])
    with paused(pids(pipeline)[1]):
        for _ in range(3):
            pipeline.run()
        with pytest.raises(PipelineFull, match="too busy to finish the request in time"):
            pipeline.infer({"x": [3]}, timeout=0.5)
    assert pipeline.infer({"x": [4]}, timeout=30)[0] == 8
    (tmp_path / "pace").write_text("0")
    assert_let_in(pipeline, {"x": [5]}, 10, timeout=0.29)
    assert 3 not in ran(tmp_path)


def test_a_request_that_can_start_at_once_is_tried_however_slow_others_were(start, tmp_path):
    (tmp_path / "f.py").write_text("import time\ndef f(x): time.sleep(float(x)); return {'y': x}")
    stages = [{"python": f"{tmp_path}/f.py:f", "replicas": 2}]
    pipeline = start({"stages": stages, "sample": {"x": 0.0}})
    pipeline.infer({"x": 1.0})
    pipeline.set_input("x", 5.0)
    pipeline.run()
    assert_let_in(pipeline, {"x": 0.0}, 0, timeout=0.9)


def test_a_camera_takes_turns_with_one_large_request(start, tmp_path):
    pipeline = start(tricky_config(tmp_path, pace=0.01, batching={"max_size": 2}))
    pipeline.set_input("x", np.zeros(10_000, int))
    pipeline.run()
    frames = pipeline.stream(({"x": [1]} for _ in Camera()), latest=True)
    assert [each[0] for each in itertools.islice(frames, 3)] == [2] * 3
    with pytest.raises(TimeoutError):
        pipeline.get_output(timeout=0)


def test_with_one_in_flight_nothing_runs_while_the_caller_has_a_result(connect, tmp_path):
    pipeline = connect(lookup_config(tmp_path))
    next(results := pipeline.stream(camera := Camera(), latest=True, max_in_flight=1))
    camera.wait_for(150)
    assert counted(pipeline, "ok") == 1
    assert next(results).index > 10
