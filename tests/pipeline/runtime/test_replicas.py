import pytest

from tests.support.models import lookup_config
from tests.support.observe import eventually, metric, paused, pids


def test_a_stuck_replica_holds_up_only_its_own_requests_and_results_stay_in_order(
    connect, tmp_path
):
    config = lookup_config(tmp_path)
    config["stages"][1]["replicas"] = 2
    pipeline = connect(config)
    _, stuck, _ = pids(pipeline)
    with paused(stuck):
        for i in range(20):
            pipeline.set_input("i", [i])
            pipeline.run()
        eventually(lambda: metric(pipeline.metrics(), "requests_total", status="ok") >= 18)
        with pytest.raises(TimeoutError):
            pipeline.get_output(timeout=0)
    assert [pipeline.get_output()[0][0] for _ in range(20)] == list(range(10, 210, 10))


def test_more_replicas_than_the_queue_is_deep_all_get_work(start, tmp_path):
    config = lookup_config(tmp_path, queue={"depth": 1})
    config["stages"][0]["replicas"] = 3
    pipeline = start(config)
    first, second, *_ = pids(pipeline)
    pipeline.set_input("i", [1])
    with paused(first), paused(second):
        pipeline.run(), pipeline.run()
        assert pipeline.infer({"i": [2]}, timeout=30)[0] == 30


@pytest.mark.opencl
def test_replicas_on_unlike_devices_are_told_apart_in_the_metrics(start, tmp_path):
    config = lookup_config(tmp_path)
    config["stages"][1]["replicas"] = ["cpu", "opencl"]
    pipeline = start(config)
    results = pipeline.stream({"i": [i]} for i in range(500))
    assert [result[0][0] for result in results] == list(range(10, 5010, 10))
    counts = [
        metric(pipeline.metrics(), "stage_seconds_count", stage="look", device=d, phase="compute")
        for d in ("cpu", "opencl:0")
    ]
    assert min(counts) > 0 and sum(counts) == 500
    assert pipeline.describe()["stages"][1]["device"] == "cpu, opencl:0"
