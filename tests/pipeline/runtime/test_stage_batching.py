import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stageline.pipeline import ConfigError, InputError, StageError
from tests.support.decoders import STATE, cut, state_loop, write_recurrent
from tests.support.models import (
    CRASH,
    ERROR,
    assert_same,
    floats,
    lookup_config,
    reference,
    tricky_config,
)
from tests.support.observe import eventually, metric, paused, pids, runs, settled
from tests.support.rows import GATHER, TABLE, WAITS, assert_no_rows_mix, queue_up

SEARCH = """
import numpy as np

def pair(query, documents):
    return {"x": documents * query}

def best(y, k):
    return {"top": np.argsort(-y)[:k]}
"""


def looking_up(folder, **keys):
    config = lookup_config(folder)
    config["stages"][1]["batching"] = keys
    return config


def test_one_stage_joins_any_numbers_of_rows_between_stages_that_have_none(start, model, tmp_path):
    (tmp_path / "search.py").write_text(SEARCH)
    path = model("g (float[N,3] x) => (y) <int64[1] a = {1}> { y = ReduceSum<keepdims=0>(x, a) }")
    stages = [
        {"name": "pair", "python": f"{tmp_path}/search.py:pair"},
        {"name": "score", "model": path},
        {"name": "best", "python": f"{tmp_path}/search.py:best"},
    ]
    config = {"stages": stages, "sample": {"query": floats(3), "documents": floats(5, 3), "k": 2}}
    with pytest.raises(ConfigError, match="could have `batching` of their own: 'pair', 'score'"):
        start(config | {"batching": {}})
    stages[1]["batching"] = WAITS
    pipeline = start(config)
    rows = 1, 3, 0, 2, 2, 8  # every batch is full, whenever its requests come
    asked = [{"query": floats(3, seed=n), "documents": floats(n, 3), "k": 3} for n in rows]
    queue_up(pipeline, *asked)
    for each in asked:
        scores = each["documents"] @ each["query"]
        assert pipeline.get_output(timeout=30)["top"].tolist() == np.argsort(-scores)[:3].tolist()
    text = pipeline.metrics()
    assert metric(text, "batch_rows_sum", stage="score") == 16 + 1  # an empty one counts 1
    assert metric(text, "batch_rows_count", stage="score") == runs(pipeline, "score") == 5
    assert metric(text, "stage_seconds_count", stage="score", phase="compute") == len(asked)
    assert metric(text, "batch_rows_count", stage="pair") == 0


@pytest.mark.parametrize("where", ["stage", "pipeline"])
def test_inputs_without_rows_keep_requests_apart_unless_they_are_equal(start, model, where):
    path = model("g (float[N,3] x, float[3] scales) => (y) { y = Mul(x, scales) }")
    keys = {"batching": WAITS | {"max_size": 2}}
    pipeline = start({"model": path} | ({"stages": [keys]} if where == "stage" else keys))
    asked = [{"x": floats(1, 3, seed=i), "scales": floats(3, seed=i % 2)} for i in range(4)]
    queue_up(pipeline, *asked)
    for each in asked:
        assert_same(pipeline.get_output(timeout=30), reference(path, each))
    assert runs(pipeline, "stage0") == 2


def test_a_bad_request_fails_alone_and_a_cancelled_one_leaves(start, tmp_path):
    pipeline = start(looking_up(tmp_path, **WAITS))
    with pytest.raises(TimeoutError):
        pipeline.infer({"i": [7, 7, 7]}, timeout=0.2)
    eventually(lambda: settled(pipeline))
    queue_up(pipeline, *({"i": i} for i in ([1], [5000], [2, 3], [*range(11), 5000])))
    assert pipeline.get_output()[0] == 20
    with pytest.raises(StageError, match="stage 'look'"):
        pipeline.get_output()
    assert pipeline.get_output()[0].tolist() == [30, 40]
    with pytest.raises(StageError):
        pipeline.get_output()


def test_a_request_that_kills_the_worker_takes_no_other_along(start, tmp_path):
    batching = {"batching": {"max_size": 4, "max_wait": "200ms"}}
    pipeline = start(tricky_config(tmp_path, stage=batching))
    answers = list(pipeline.stream(({"x": [x]} for x in (1, CRASH, ERROR, 4)), return_errors=True))
    assert [answers[0][0], answers[3][0]] == [2, 8]
    assert "killed by SIGKILL" in str(answers[1]) and "ValueError" in str(answers[2])
    before, passed = runs(pipeline, "tricky"), runs(pipeline, "before")
    with paused(pids(pipeline)[1]):
        queue_up(pipeline, *({"x": [x]} for x in range(4)))
        eventually(lambda: runs(pipeline, "before") == passed + 4)
    assert [pipeline.get_output()[0] for _ in range(4)] == [0, 2, 4, 6]
    assert runs(pipeline, "tricky") == before + 1, "its new worker has been given the rules"


def test_waiting_for_company_is_no_hang_and_a_stop_ends_it(start, tmp_path):
    config = looking_up(tmp_path, max_size=4, max_wait="1h")
    config["stages"][1]["timeout"] = "100ms"
    pipeline = start(config)
    queue_up(pipeline, {"i": [1]})
    time.sleep(0.4)
    pipeline.stop()
    assert pipeline.get_output()[0] == 20
    assert metric(pipeline.metrics(), "worker_restarts_total") == 0


def test_a_request_with_too_many_rows_is_refused(start, model):
    path = model("g (float[N,K] x) => (y) { y = Neg(x) }")
    pipeline = start({"model": path, "stages": [{"batching": {"max_size": 4}}]})
    with pytest.raises(InputError, match="16,000,000 rows"):
        pipeline.infer({"x": np.ones((16_000_000, 0), "f")})


def test_a_host_tells_of_more_micro_batches_than_one_report_could_hold(start, model, serve_worker):
    path, x = model("g (float[N] x) => (y) { y = Neg(x) }"), floats(40_000)
    config = {"model": str(path), "stages": [{"batching": {"max_size": 2}}]}
    pipeline = start(serve_worker().hosting(config, 0))
    assert_same(pipeline.infer({"x": x}), [-x])
    assert runs(pipeline, "stage0") == 20_000


def test_rows_never_mix_on_a_host_with_replicas_timeouts_and_kills(start, model, serve_worker):
    path = model(GATHER, w=TABLE)
    stages = [
        {"until": "z", "replicas": 2, "batching": {"max_size": 7, "pad": {"i": 0}}},
        {"batching": {"max_size": 5}},
    ]
    pipeline = start(serve_worker().hosting({"model": str(path), "stages": stages}, 1))
    victims = dict(zip((200, 400, 600), pids(pipeline), strict=True))
    assert_no_rows_mix(
        pipeline, 800, 0.002, lambda n: n in victims and os.kill(victims[n], signal.SIGKILL)
    )
    assert metric(pipeline.metrics(), "worker_restarts_total") == 3


def test_a_stage_whose_rows_affect_each_other_is_refused_with_those_that_could_batch(start, model):
    path = model("g (float[N,4] x) => (y) { a = Neg(x) y = Softmax<axis=0>(a) }")
    stages = [{"name": "first", "until": "a"}, {"name": "last", "batching": {}}]
    with pytest.raises(ConfigError, match=r"^stage 'last'.*Softmax node 'y'.*own: 'first'$"):
        start({"model": path, "stages": stages})


def test_a_parked_stage_batches_again(start, tmp_path):
    shutdown = {"idle_timeout": "100ms", "on_idle": "park"}
    pipeline = start(looking_up(tmp_path, **WAITS) | {"shutdown": shutdown})
    eventually(lambda: not pids(pipeline))
    assert [each[0] for each in pipeline.stream({"i": [i]} for i in range(4))] == [10, 20, 30, 40]
    assert runs(pipeline, "look") == 1


def test_steps_of_different_sequences_share_a_batch_through_a_kill(start, tmp_path):
    path = write_recurrent(tmp_path / "model.onnx")
    stages = [{"until": cut(0)}, {}]
    batching = {"max_size": 6, "max_wait": "100ms"}
    pipeline = start({"model": path, "state": STATE, "stages": stages, "batching": batching})
    victim = pids(pipeline)[1]

    def run(n):
        xs, results = list(floats(20, 1 + n % 2, 8, seed=n)), []
        with pipeline.sequence() as sequence:
            for result in sequence.stream({"x": x} for x in xs):
                results.append(result[0])
                if (n, result.index) == (0, 9):
                    os.kill(victim, signal.SIGKILL)
        np.testing.assert_allclose(results, state_loop(path, xs), atol=1e-4)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, range(4)))
    assert runs(pipeline, "stage0") < 4 * 20 / 2
    eventually(lambda: metric(pipeline.metrics(), "state_bytes") == 0)


def test_a_state_with_its_rows_along_another_axis_is_joined_there(start, model):
    body = "a = Add(h, x) next = Tanh(a) y = ReduceMax<axes=[0], keepdims=0>(next)"
    path = model(
        f"g (float[N,2] x, float[2,N,2] h) => (float[N,2] y, float[2,N,2] next) {{{body}}}"
    )
    stages = [{"batching": {"max_size": 2, "max_wait": "1h"}}]
    pipeline = start({"model": path, "state": {"tensors": {"h": "next"}}, "stages": stages})

    def run(n):
        with pipeline.sequence() as sequence:
            return [sequence.infer({"x": floats(1, 2, seed=n)}) for _ in range(2)][-1]

    with ThreadPoolExecutor(2) as threads:
        for n, result in enumerate(threads.map(run, range(2))):
            assert_same(result, [np.tanh(np.tanh(x := floats(1, 2, seed=n)) + x)])
    assert runs(pipeline, "stage0") == 2


def test_a_sequence_that_closes_while_its_step_waits_leaves_no_state(start, tmp_path):
    path = write_recurrent(tmp_path / "model.onnx")
    pipeline = start({"model": path, "state": STATE, "batching": WAITS})
    with paused(*pids(pipeline)), pipeline.sequence() as sequence, pytest.raises(TimeoutError):
        sequence.infer({"x": floats(1, 8)}, timeout=0.1)
    eventually(lambda: settled(pipeline))
    assert metric(pipeline.metrics(), "state_bytes") == 0


def test_requests_that_take_turns_for_longer_than_the_timeout_are_no_hang(start, tmp_path):
    config = tricky_config(tmp_path, pace=0.03, stage={"batching": {"max_size": 2}})
    for stage in config["stages"]:
        stage["timeout"] = 1
    pipeline = start(config)
    assert all(each[0].sum() == 24 for each in pipeline.stream([{"x": [1] * 12}] * 8))
    assert metric(pipeline.metrics(), "worker_restarts_total") == 0
