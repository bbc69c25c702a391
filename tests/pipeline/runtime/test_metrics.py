import time
from itertools import pairwise

from stageline.pipeline.runtime.metrics import BOUNDS
from tests.support.models import lookup_config
from tests.support.observe import eventually, metric, paused, pids, runs


def test_buckets_run_from_10_microseconds_to_a_minute_in_small_steps():
    assert (BOUNDS[0], BOUNDS[-1]) == (1e-5, 60)
    assert all(1 < high / low <= 1.5 for low, high in pairwise(BOUNDS))


def test_counts_add_up_and_leave_out_the_warm_up(start, tmp_path):
    pipeline, bystander = (start(lookup_config(tmp_path)) for _ in range(2))
    items = [{"i": [1]}] * 5 + [{"i": [1, 2]}] * 2 + [{"i": [5000]}] * 3 + [{"wrong": [1]}]
    list(pipeline.stream(items, return_errors=True))
    text = pipeline.metrics()
    statuses = ("ok", "error", "rejected", "cancelled")
    assert [metric(text, "requests_total", status=each) for each in statuses] == [7, 3, 1, 0]
    modes = ("eager", "capture", "replay")
    assert [metric(text, "stage_runs_total", stage="add", mode=m) for m in modes] == [0, 1, 9]
    for phase in "wait", "compute", "copy":
        assert metric(text, "stage_seconds_count", stage="look", device="cpu", phase=phase) == 10
    assert metric(text, "request_seconds_count") == 7
    assert metric(text, "admission_seconds_bucket", le="+Inf") == 10
    assert metric(text, "queue_depth") == metric(text, "worker_restarts_total") == 0
    assert metric(bystander.metrics(), "requests_total") == 0


def test_time_spent_waiting_is_charged_to_the_stage_that_caused_it(start, tmp_path):
    pipeline = start(lookup_config(tmp_path))
    pipeline.set_input("i", [1])
    with paused(pids(pipeline)[1]):
        began = time.monotonic()
        pipeline.run()
        eventually(lambda: runs(pipeline, "add"))
        time.sleep(1 + time.monotonic() - began)
    pipeline.get_output()
    text = pipeline.metrics()
    waited = metric(text, "stage_seconds_sum", stage="look", phase="wait")
    assert metric(text, "stage_seconds_sum") - waited < waited
    assert metric(text, "request_seconds_sum") >= max(1, waited)
