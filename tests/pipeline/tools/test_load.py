from types import SimpleNamespace

from stageline.pipeline.tools.load import throughput


def test_throughput_is_measured_although_the_time_is_up_before_the_pipeline_is_full():
    one_at_a_time = SimpleNamespace(
        describe=lambda: {"stages": [{"pids": [1, 2]}]}, stream=lambda requests, **_: requests
    )
    assert throughput(one_at_a_time, {}, seconds=0, batch=4) > 0
