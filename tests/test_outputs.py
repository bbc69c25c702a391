"""Requests that ask for some of the outputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton

from stageline.pipeline import InputError
from tests.support.models import write
from tests.support.observe import metric


def towers(folder, **keys):
    """`score` needs both towers, and `same` is an input as it is."""

    def stage(name, reads, body, **keys):
        text = f"g ({', '.join(f'float[N] {each}' for each in reads)}) => ({name}) {{ {body} }}"
        return {"name": name, "model": str(write(folder / f"{name}.onnx", text)), **keys}

    stages = [
        stage("left", "a", "left = Neg(a)", inputs={"a": "a"}),
        stage("right", "b", "right = Add(b, b)", inputs={"b": "b"}),
        stage("score", ["left", "right"], "score = Mul(left, right)"),
    ]
    outputs = {name: f"{name}.{name}" for name in ("left", "right", "score")}
    return {"name": "towers", "stages": stages, "outputs": outputs, **keys}


def runs(pipeline):
    text = pipeline.metrics()
    return [metric(text, "stage_runs_total", stage=each) for each in ("left", "right", "score")]


def test_only_the_stages_and_inputs_that_the_outputs_need_are_used(connect, tmp_path):
    pipeline = connect(towers(tmp_path))
    for _ in range(2):
        assert dict(pipeline.infer({"b": [2.0]}, outputs=["right"])) == {"right": 4}
    assert pipeline.infer({"a": [1.0], "b": [2.0, 3.0]}, outputs="left").keys() == ["left"]
    both = {"a": [1.0], "b": [2.0]}
    results = list(pipeline.stream([both] * 3, outputs=["right", "left"]))
    assert [(each.index, each.keys(), *each) for each in results] == [
        (i, ["right", "left"], 4, -1) for i in range(3)
    ]
    assert runs(pipeline) == [4, 5, 0]
    assert list(pipeline.infer(both)) == [-1, 4, -4]
    for outputs, problem in (["score"], "no value for input 'a'"), (["lft"], "'left'"), ([], "one"):
        with pytest.raises(InputError, match=problem):
            pipeline.infer({"b": [2.0]}, outputs=outputs)


def test_requests_for_different_outputs_are_batched_apart(start, tmp_path):
    pipeline = start(towers(tmp_path, batching={"max_size": 2, "max_wait": "1h"}))

    def ask(n):
        return pipeline.infer({"a": [n], "b": [n]}, outputs=["left", "right"][int(n) % 2])[0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, [1.0, 2.0, 3.0, 4.0])) == [2, -2, 6, -4]
    assert runs(pipeline) == [1, 1, 0]


@pytest.mark.parametrize("hosted", [(0, 2), (1, 2)])
def test_a_host_gets_nothing_of_a_stage_that_is_skipped(start, serve_worker, tmp_path, hosted):
    config, worker = towers(tmp_path), serve_worker()
    for stage in hosted:
        config = worker.hosting(config, stage)
    pipeline = start(config)
    for n in 1.0, 2.0:
        assert pipeline.infer({"a": [n]}, outputs=["left"])[0] == -n
        assert pipeline.infer({"b": [n]}, outputs=["right"])[0] == 2 * n
        assert pipeline.infer({"a": [n], "b": [n]}, outputs=["score"])[0] == -2 * n * n
    assert runs(pipeline) == [4, 4, 2]


def test_a_kserve_client_runs_only_what_it_asks_for(serve, tmp_path):
    server = serve(towers(tmp_path))
    b = triton.InferInput("b", [1], "FP32").set_data_from_numpy(np.float32([2]))
    with triton.InferenceServerClient(server.address) as client:
        result = client.infer("towers", [b], outputs=[triton.InferRequestedOutput("right")])
    assert result.as_numpy("right") == 4 and runs(server.client()) == [0, 1, 0]
