"""The calls, each on a Pipeline and on a Client."""

import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from stageline.client import (
    InputError,
    NothingPending,
    PipelineFull,
    PipelineStopped,
    StageError,
)
from stageline.pipeline import Pipeline
from tests.support.models import assert_same, chain_config, lookup_config
from tests.support.observe import alive, eventually, metric, paused, pids
from tests.support.observe import counted as requests_counted
from tests.support.serving import Server


@pytest.fixture(scope="module", params=["local", "grpc"])
def lookup(request, tmp_path_factory):
    """One for all the tests that leave it running, with nothing unread."""
    config = lookup_config(folder := tmp_path_factory.mktemp("lookup"), queue={"depth": 4})
    if request.param == "local":
        with Pipeline.from_config(config) as pipeline:
            yield pipeline
    else:
        with closing(Server(folder, config)) as server:
            yield server.ready().client()


@pytest.fixture
def counted(lookup):
    """Gives the requests of a status since the test began."""
    eventually(lambda: metric(lookup.metrics(), "requests_in_flight") == 0)
    before = {status: requests_counted(lookup, status) for status in ("ok", "cancelled")}
    return lambda status: requests_counted(lookup, status) - before[status]


@pytest.mark.parametrize("cut", [False, True], ids=["four-models", "one-cut-model"])
def test_the_four_stage_chain(connect, tmp_path, cut):
    pipeline = connect(chain_config(tmp_path, cut=cut))
    workers, count = pids(pipeline), 3000 if cut else 300
    inputs = [np.full((3, 3), i, np.float32) + np.eye(3, dtype=np.float32) for i in range(count)]
    ids = []
    for x in inputs:
        pipeline.set_input("x", x)
        ids.append(pipeline.run())
    for id, x in zip(ids, inputs, strict=True):
        result = pipeline.get_output()
        assert result.id == id
        np.testing.assert_array_equal(result[0], (x * 5 + 2 + 3) * 4 - 5, strict=True)
    assert metric(pipeline.metrics(), "stage_runs_total", mode="replay") == 4 * count
    pipeline.stop()
    assert len(set(workers)) == 4 and not any(map(alive, workers))


def test_inputs_are_copied_and_stay_set_and_results_are_the_callers(lookup):
    i = np.array([1, 2])
    lookup.set_input("i", i)
    i[:] = 50
    lookup.run()
    lookup.run()
    kept = lookup.get_output()[0]
    kept += 1
    assert list(lookup.get_output()["y"]) == [20, 30]
    assert len(list(lookup.stream({"i": [n, n]} for n in range(100)))) == 100
    assert list(kept) == [21, 31]


def test_any_layout_and_any_safe_type_is_accepted(lookup):
    grid = np.arange(12).reshape(3, 4)
    for i in (
        *(grid[:, 1], grid[0, ::-1], np.broadcast_to(7, 5), grid[0, :0], [4, 5]),
        *(grid[1].astype(dtype) for dtype in (">i8", "uint8", "uint64", ">i2")),
    ):
        assert list(lookup.infer({"i": i})[0]) == [10 * (int(n) + 1) for n in i]


def test_odd_types_and_shapes_cross_every_boundary(connect, model):
    path = model(
        """g (float16 half, bool[N,4] none, string[M] text) => (a, b, c) {
        p = Identity(half) q = Not(none) r = Identity(text)
        a = Neg(p) b = Not(q) c = Identity(r) }"""
    )
    pipeline = connect({"model": str(path), "stages": [{"until": ["p", "q", "r"]}, {}]})
    for _ in range(2):
        result = pipeline.infer({"half": 1.5, "none": np.ones((0, 4), bool), "text": ["", "día"]})
        expected = np.array(-1.5, np.float16), np.ones((0, 4), bool), np.array(["", "día"], object)
        assert_same(result, expected)
    with pytest.raises(InputError, match="do not fit in float16"):
        pipeline.set_input("half", 1e6)


def test_a_bad_request_is_refused_with_the_cause_and_the_next_one_works(lookup):
    for inputs, message in [
        ({}, "no value for input 'i'"),
        ({"ii": [1]}, "no input 'ii'; did you mean 'i'"),
        ({"i": [[1]]}, r"must be int64\[N\], but has shape \[1, 1\]"),
        ({"i": [1.0]}, "but is float64"),
        ({"i": [True]}, "but is bool"),
        ({"i": np.array([2**63], np.uint64)}, "do not fit in int64"),
        ({"i": [[1], [1, 2]]}, "is not an array"),
        ({"i": [None]}, "neither numbers nor text"),
        ({"i": [1j]}, "is complex128"),
        (np.array([1]), "a dict of arrays"),
    ]:
        with pytest.raises(InputError, match=message):
            lookup.infer(inputs)
    with pytest.raises(ValueError, match="a timeout is"):
        lookup.get_output(timeout=-1)
    assert lookup.infer({"i": [1]})[0] == 20


def test_a_failed_request_fails_alone_and_in_its_place(lookup):
    ids = []
    for i in 1, 5000, 3:
        lookup.set_input("i", [i])
        ids.append(lookup.run())
    assert lookup.get_output()[0] == 20
    with pytest.raises(StageError, match=r"stage 'look'.*Gather.*bounds") as failure:
        lookup.get_output()
    assert (failure.value.id, failure.value.stage) == (ids[1], "look")
    assert lookup.get_output()[0] == 40
    with pytest.raises(NothingPending):
        lookup.get_output()


def test_a_timeout_keeps_the_result(lookup):
    with pytest.raises(TimeoutError):
        lookup.get_output(timeout=0.01)
    lookup.set_input("i", [1])
    with paused(pids(lookup)[0]):
        lookup.run()
        for timeout in 0, 0.05:
            with pytest.raises(TimeoutError):
                lookup.get_output(timeout=timeout)
    assert lookup.get_output(timeout=float("inf"))[0] == 20


def test_a_full_pipeline_refuses_and_later_makes_room(connect, tmp_path):
    pipeline = connect(lookup_config(tmp_path, queue={"depth": 2}))
    with pytest.raises(InputError, match=r"no value for input 'i' \(int64\[N\]\)"):
        pipeline.run()
    refused = requests_counted(pipeline, "rejected")
    pipeline.set_input("i", [1])
    with ThreadPoolExecutor() as threads:
        with paused(pids(pipeline)[1]):
            accepted = [pipeline.run() for _ in range(5)]  # one running, and two before each stage
            with pytest.raises(PipelineFull):
                pipeline.run(timeout=0.2)
            with pytest.raises(PipelineFull):
                pipeline.infer({"i": [1]}, timeout=0)
            eventually(lambda: metric(pipeline.metrics(), "queue_depth") == 4)
            waiting = threads.submit(pipeline.run, timeout=None)
        accepted.append(waiting.result())
    assert [pipeline.get_output().id for _ in accepted] == accepted
    assert requests_counted(pipeline, "ok") == 6
    assert requests_counted(pipeline, "rejected") == refused + 2


def test_unread_results_hold_back_run_only(connect, tmp_path):
    pipeline = connect(lookup_config(tmp_path, queue={"unread": "1KiB"}))
    pipeline.set_input("i", [1])
    pipeline.run()
    eventually(lambda: requests_counted(pipeline, "ok") == 1)
    with pytest.raises(PipelineFull, match="get_output"):
        pipeline.run(timeout=0.05)
    assert pipeline.infer({"i": [2]})[0] == 30
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(pipeline.run)
        pipeline.get_output()
        assert pipeline.get_output(timeout=30).id == waiting.result()


def test_infer_is_safe_from_many_threads(lookup):
    with ThreadPoolExecutor(32) as threads:
        results = threads.map(lambda i: lookup.infer({"i": [i]})[0][0], range(900))
    assert list(results) == [10 * (i + 1) for i in range(900)]


def test_an_infer_that_times_out_gives_its_room_back(lookup, counted):
    with paused(pids(lookup)[0]):
        for timeout in [0, 0.005] * 15:
            with pytest.raises(TimeoutError) as failure:
                lookup.infer({"i": [1]}, timeout=timeout)
            assert not isinstance(failure.value, PipelineFull)
    assert lookup.infer({"i": [2]})[0] == 30
    assert (counted("cancelled"), counted("ok")) == (30, 1)


def test_a_stream_copies_each_item_before_it_reads_the_next(lookup):
    def reusing():
        i = np.zeros(1, np.int64)
        for i[0] in range(300):
            yield {"i": i}

    assert [result[0][0] for result in lookup.stream(reusing())] == list(range(10, 3010, 10))


def test_a_waiting_source_holds_back_no_result(lookup):
    camera = queue.SimpleQueue()
    results = lookup.stream(iter(camera.get, None))
    for i in range(3):
        camera.put({"i": [i]})
        assert next(results)[0] == 10 * (i + 1)
    camera.put(None)
    assert not list(results)


def test_max_in_flight_bounds_how_far_the_source_is_ahead(lookup):
    ahead, taken = [], 0

    def source():
        for read in range(1, 51):
            ahead.append(read - taken)
            yield {"i": [1]}

    for _ in lookup.stream(source(), max_in_flight=3):
        eventually(lambda taken=taken: len(ahead) >= min(taken + 3, 50))
        taken += 1
    assert max(ahead) == 3


def test_errors_in_a_stream_come_in_their_turn(lookup):
    items = [{"i": [1]}, {"i": [5000]}, {"j": [1]}, {"i": [None]}, {"i": [2]}]
    answers = list(lookup.stream(items, return_errors=True))
    assert [type(answer) for answer in answers[1:4]] == [StageError, InputError, InputError]
    assert (answers[0][0], answers[4][0]) == (20, 30)

    results = lookup.stream(items)
    assert next(results)[0] == 20
    with pytest.raises(StageError):
        next(results)
    assert not list(results)

    results = lookup.stream(({"i": [2 // n]} for n in (1, 0)), return_errors=True)
    assert next(results)[0] == 30
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_closing_a_stream_cancels_its_requests(lookup, counted):
    go_on = threading.Event()

    def source():
        yield {"i": [1]}
        go_on.wait()
        yield from itertools.repeat({"i": [1]})

    others, results = set(threading.enumerate()), lookup.stream(source())
    next(results)
    with paused(pids(lookup)[0]):
        go_on.set()
        eventually(lambda: metric(lookup.metrics(), "queue_depth") == 4)
        results.close()
        eventually(lambda: counted("cancelled") >= 5)
    eventually(
        lambda: all(t in others for t in threading.enumerate() if t.name == "stageline-stream")
    )
    assert lookup.infer({"i": [2]})[0] == 30
    assert counted("ok") == 2


def test_stop_finishes_what_was_accepted_and_keeps_it_readable(connect, tmp_path):
    lookup = connect(lookup_config(tmp_path))
    workers, kept = pids(lookup), lookup.infer({"i": [1, 2]})[0]
    lookup.set_input("i", [1])
    with ThreadPoolExecutor() as threads:
        with paused(workers[0]):
            ids = [lookup.run() for _ in range(5)]
            entering = threads.submit(lookup.run)
            stopping = threads.submit(lookup.stop)
            assert isinstance(entering.exception(), PipelineStopped)
        stopping.result()
    assert not any(map(alive, workers))
    assert list(kept) == [20, 30]
    lookup.stop()
    assert [lookup.get_output().id for _ in ids] == ids
    with pytest.raises(NothingPending):
        lookup.get_output()
    for call in (
        lookup.run,
        lambda: lookup.set_input("i", [1]),
        lambda: lookup.infer({"i": [1]}),
        lambda: lookup.get_output(timeout=60),
        lambda: list(lookup.stream([{"i": [1]}], return_errors=True)),
    ):
        with pytest.raises(PipelineStopped):
            call()


def test_stop_fails_what_does_not_finish_in_time_and_every_waiting_call(connect, tmp_path):
    lookup = connect(lookup_config(tmp_path))
    workers = pids(lookup)
    lookup.set_input("i", [1])
    lookup.run()
    camera = queue.SimpleQueue()
    camera.put({"i": [1]})
    stream = lookup.stream(iter(camera.get, None))
    next(stream)
    with ThreadPoolExecutor() as threads, paused(workers[0]):
        lookup.run()
        waiting = [threads.submit(lookup.infer, {"i": [1]}), threads.submit(next, stream)]
        eventually(lambda: metric(lookup.metrics(), "queue_depth") == 1)
        lookup.stop(timeout=0.1)
        assert all(isinstance(call.exception(), PipelineStopped) for call in waiting)
    camera.put(None)
    assert not any(map(alive, workers))
    assert lookup.get_output()[0] == 20
    with pytest.raises(PipelineStopped, match="did not finish"):
        lookup.get_output()


def test_describe(connect, model):
    path = model("g (float[N,3,?] x, int32[] any, bool flag) => (float[N,3,?] y) { y = Neg(x) }")
    description = connect({"model": str(path)}).describe()
    (stage,) = description.pop("stages")
    assert description == {
        "name": "model",
        "inputs": [
            {"name": "x", "dtype": "float32", "shape": ["N", 3, None]},
            {"name": "any", "dtype": "int32", "shape": None},
            {"name": "flag", "dtype": "bool", "shape": []},
        ],
        "outputs": [{"name": "y", "dtype": "float32", "shape": ["N", 3, None]}],
    }
    assert alive(*stage.pop("pids")) and stage.pop("device_name")
    assert stage == {
        "name": "stage0",
        "inputs": {"x": "x"},
        "device": "cpu",
        "nodes": 1,
        "cpu_nodes": 0,
        "replay": "bound",
    }


def test_large_tensors_pass_both_ways(lookup):
    i = np.random.default_rng(0).integers(0, 999, 3_000_000)
    assert_same(lookup.infer({"i": i}), [np.float32(10 * (i + 1))])
