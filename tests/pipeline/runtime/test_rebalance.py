"""Cuts that move, with real workers. The stages' times are made up, so that no test is timed."""

import logging
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.partition.costs import Speed
from stageline.pipeline.planner.profiler import NodeProfiler
from stageline.pipeline.runtime import rebalancer, switching
from stageline.pipeline.runtime.router import Router
from tests.support.decoders import plain_loop, write_decoder
from tests.support.models import write
from tests.support.observe import eventually, metric, paused, pids
from tests.support.serving import stageline, write_config

NODES = 24
X = {"x": np.zeros(1, np.int64)}


@pytest.fixture(autouse=True)
def alike(monkeypatch):
    def measure(self, placement, batch=1):
        return Speed([1e-3] * len(self._graph.nodes), 0, 1, "")

    monkeypatch.setattr(NodeProfiler, "measure_speed", measure)


@pytest.fixture
def slowdowns(monkeypatch):
    """By stage. Each reading has ten more runs, which take that times as long as was measured."""
    given, seconds, readings = {}, {}, [0]

    def totals(version):
        readings[0] += 10
        for name, part in ((stage.name, stage.part) for stage in version.plan.stages):
            seconds[name] = seconds.get(name, 0) + 10 * (part.seconds or 1e-3) * given.get(name, 1)
        return {name: rebalancer._Totals(readings[0], each) for name, each in seconds.items()}

    monkeypatch.setattr(rebalancer, "_totals", totals)
    return given


def counting(folder, *stages, step=1, rows=()):
    """It adds `step` in each node, and 100 times that in the last."""
    body = " ".join(f"x{i + 1} = Add(x{i or ''}, w)" for i in range(NODES - 1))
    text = f"g (int64[N] x) => (y) {{ {body} y = Add(x{NODES - 1}, last) }}"
    path = write(folder / "m.onnx", text, w=np.array([step]), last=np.full((*rows, 1), 100 * step))
    return {"model": str(path), "stages": [*stages] or [{}, {}], "sample": {"x": [0]}}


def nodes(pipeline):
    return [stage["nodes"] for stage in pipeline.describe()["stages"]]


def test_live_times_are_those_of_the_stages_runs(start, tmp_path):
    pipeline = start(counting(tmp_path))
    assert pipeline.rebalance() is False  # with nothing to go by
    list(pipeline.stream([X] * 10))
    text, live = pipeline.metrics(), pipeline._rebalancer._read()
    for name, seconds in live.items():
        phases = (
            metric(text, "stage_seconds_sum", stage=name, phase=p) for p in ("compute", "copy")
        )
        assert seconds == pytest.approx(sum(phases) / 10)
    assert len(live) == 2 and pipeline._rebalancer._read() is None


def test_measured_cuts_move_and_named_cuts_and_new_weights_stay(start, tmp_path, slowdowns, caplog):
    caplog.set_level(logging.INFO)
    pipeline = start(counting(tmp_path, {}, {"until": "x18"}, {}))
    pipeline.load_params({"last": np.array([1000])})
    assert nodes(pipeline) == [9, 9, 6] and not pipeline.rebalance()
    slowdowns["stage0"] = 2
    assert pipeline.rebalance() and nodes(pipeline) == [6, 12, 6]
    assert "from 9+9+6 nodes to 6+12+6 nodes, as" in caplog.text and "takes 18 ms" in caplog.text
    assert not pipeline.rebalance() and pipeline.infer(X)[0] == 1023
    slowdowns["stage0"] = 1
    assert pipeline.rebalance() and nodes(pipeline) == [9, 9, 6] and pipeline.infer(X)[0] == 1023
    assert len([*pipeline._engine.files.folder.iterdir()]) == 1


def test_it_goes_back_if_a_move_has_not_paid(start, tmp_path, slowdowns):
    pipeline = start(counting(tmp_path))
    slowdowns["stage0"] = 2
    assert pipeline.rebalance() and nodes(pipeline) == [8, 16]
    slowdowns["stage1"] = 2
    assert pipeline.rebalance() and nodes(pipeline) == [12, 12]
    slowdowns["stage1"] = 1
    assert not pipeline.rebalance()


def test_a_move_never_brings_in_a_model_that_has_changed_on_disk(start, tmp_path, slowdowns):
    pipeline = start(counting(tmp_path))
    counting(tmp_path, step=2)
    slowdowns["stage0"] = 2
    with pytest.raises(ConfigError, match="have changed since it was loaded"):
        pipeline.rebalance()
    assert pipeline.infer(X)[0] == 123
    pipeline.reload()
    assert pipeline.rebalance() and pipeline.infer(X)[0] == 246


def test_it_moves_by_itself_once_a_reload_has_asked_for_that(start, tmp_path, slowdowns):
    pipeline = start(config := counting(tmp_path))
    slowdowns["stage1"] = 2
    pipeline.reload(config | {"rebalance": {"every": "50ms"}})
    eventually(lambda: nodes(pipeline) == [16, 8])
    assert pipeline.infer(X)[0] == 123


@pytest.mark.parametrize("fits", [True, False])
def test_answers_go_on_through_a_move(start, tmp_path, slowdowns, monkeypatch, fits):
    monkeypatch.setattr(switching, "fits_beside", lambda *_: fits)
    path = write_decoder(tmp_path / "decoder")
    keys = {"generate": {}, "stages": [{}, {}], "shutdown": {"drain_timeout": 0}}
    pipeline = start({"model": str(path)} | keys)
    answers = [pipeline.generate(prompt, max_tokens=150) for prompt in "ab"]
    firsts = [next(each) for each in answers]
    slowdowns["stage0"] = 3
    assert pipeline.rebalance()
    for prompt, first, rest in zip("ab", firsts, answers, strict=True):
        assert [token.id for token in (first, *rest)] == plain_loop(path, prompt, 150)
    assert metric(pipeline.metrics(), "tokens_total") == 302


@pytest.mark.parametrize("batching", [None, {"max_size": 2}])
def test_a_host_that_is_away_is_planned_around_and_taken_back(
    start, serve_worker, tmp_path, caplog, batching
):
    caplog.set_level(logging.INFO)
    worker, config = serve_worker(), counting(tmp_path, {}, {"until": "x18"}, {})
    keys = {"rebalance": {"every": "200ms"}, "batching": batching}
    pipeline = start(worker.hosting(config, 1) | keys)
    requests = [{"x": np.arange(3) + 1000 * i} for i in range(30)]
    with ThreadPoolExecutor() as threads:
        with paused(pids(pipeline)[1]):
            results = threads.submit(list, pipeline.stream(requests))
            eventually(lambda: metric(pipeline.metrics(), "requests_in_flight") > 2)
            worker.process.kill()
        for request, result in zip(requests, results.result(), strict=True):
            assert result[0].tolist() == (request["x"] + 123).tolist()
    assert nodes(pipeline) == [18, 6] and metric(pipeline.metrics(), "requests_total") == 30
    serve_worker("--listen", worker.address)
    eventually(lambda: f"{worker.address} is back" in caplog.text)
    assert len(nodes(pipeline)) == 3 and pipeline.infer(X)[0] == 123
    assert f"{worker.address} is away" in caplog.text


def test_answers_go_on_without_their_host(start, serve_worker, tmp_path):
    worker, path = serve_worker(), write_decoder(tmp_path / "decoder")
    config = {"model": str(path), "generate": {}, "stages": [{}, {}], "rebalance": {"every": 0.2}}
    pipeline = start(worker.hosting(config, 1))
    first = next(answer := pipeline.generate("a", max_tokens=150))
    worker.process.kill()
    assert [token.id for token in (first, *answer)] == plain_loop(path, "a", 150)
    assert len(nodes(pipeline)) == 1


def test_a_host_is_waited_for_where_the_rest_lack_the_memory(start, serve_worker, tmp_path, caplog):
    worker, config = serve_worker(), counting(tmp_path, {"memory": 200}, {}, rows=[100])
    pipeline = start(worker.hosting(config, 1) | {"rebalance": {"every": 0.1}})
    worker.process.kill()
    eventually(lambda: "the cuts cannot move" in caplog.text and "of memory" in caplog.text)
    serve_worker("--listen", worker.address)
    assert pipeline.infer(X)[0][0] == 123 and len(nodes(pipeline)) == 2


def test_it_is_refused_where_no_cut_can_move(tmp_path):
    on = {"rebalance": {}}
    for stages in [{}], [{"until": "x1"}, {}]:
        with pytest.raises(ConfigError, match="rebalance: only moves measured cuts"):
            configure(counting(tmp_path, *stages) | on)
    done = stageline("build", write_config(tmp_path, counting(tmp_path) | on), "-o", "a.stageline")
    assert done.returncode == 2 and "`rebalance`" in done.stderr


def test_times_from_after_a_reload_are_not_compared_with_those_before(start, tmp_path, slowdowns):
    rebalancing = (pipeline := start(counting(tmp_path)))._rebalancer
    rebalancing._look(1)
    pipeline.reload(counting(tmp_path, {"name": "a"}, {"name": "b"}))
    rebalancing._look(1)  # as when a look has waited for that reload
    slowdowns["a"] = 2
    assert pipeline.rebalance() and nodes(pipeline) == [8, 16]


def test_a_reload_loses_no_request_that_a_move_has_given_back(
    start, tmp_path, slowdowns, monkeypatch
):
    monkeypatch.setattr(switching, "fits_beside", lambda *_: False)
    engine = (pipeline := start(counting(tmp_path)))._engine
    pipeline.set_input("x", X["x"])
    slowdowns["stage0"] = 2
    with ThreadPoolExecutor() as threads:
        with monkeypatch.context() as patch:
            with paused(pids(pipeline)[0]):
                pipeline.run()
                patch.setattr(Router, "has_room", False)
                moved = threads.submit(pipeline.rebalance)
                eventually(lambda: engine._waiting)
            assert moved.result()
            reloaded = threads.submit(pipeline.reload, counting(tmp_path, step=2))
            wait([reloaded], timeout=1.5)
        engine._dispatcher.post(lambda: None)
        reloaded.result()
    assert pipeline.get_output()[0] == 123 and pipeline.infer(X)[0] == 246
