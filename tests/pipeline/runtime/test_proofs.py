"""Stages that would pass a check on the sample alone, and then give a wrong result in a batch."""

import numpy as np
import pytest

from stageline.pipeline import ConfigError
from tests.support.observe import eventually, metric, paused, pids
from tests.support.rows import queue_up

ROWS = {"x": [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]]}
PAD = {"x": 0}


@pytest.fixture
def batched(start, tmp_path):
    def started(parameters, result, sample, **keys):
        code = f"import numpy as np\ndef f({parameters}): return {{'y': {result}}}"
        (tmp_path / "f.py").write_text(code)
        stage = {"python": f"{tmp_path}/f.py:f", "batching": {"max_wait": "100ms"} | keys}
        return start({"stages": [stage], "sample": sample})

    return started


def together(pipeline, *requests):
    """The worker finds them all at once."""
    with paused(*pids(pipeline)):
        queue_up(pipeline, *requests)
        eventually(lambda: metric(pipeline.metrics(), "queue_depth") == len(requests) - 1)
    return [pipeline.get_output()[0].tolist() for _ in requests]


@pytest.mark.parametrize(
    ("parameters", "result", "sample", "pad", "reason"),
    [
        ("x, on", "x / x.max() if on else x", ROWS | {"on": False}, {}, "with 'on' as True"),
        ("x, w=None", "x * (x.max() if w is None else w)", ROWS | {"w": ROWS["x"]}, {}, "left out"),
        ("x, k", "x - k * x.mean(1)[:, None]", ROWS | {"k": 0.0}, PAD, "with 'k' as 1"),
        ("x", "x[:, -16:].sum(1)", ROWS, PAD, "padding changes"),
        ("x", "abs(x).mean(1) > 3", ROWS, PAD, "padding changes"),
        ("x", "x[:20]", ROWS, {}, r"is \[20, 3\] for 64 row"),
        ("t", "[s for x in t for s in x.split('. ') if s]", {"t": ["a", "b"]}, {}, "independent"),
        ("t, no", "[x in no for x in t]", {"t": ["a"], "no": ["a"]}, {}, "independent"),
    ],
)
def test_it_is_refused(batched, parameters, result, sample, pad, reason):
    with pytest.raises(ConfigError, match=reason):
        batched(parameters, result, sample, pad=pad)


def test_a_setting_that_looks_like_a_row_has_to_be_equal(batched):
    result = "[{'de': 'Hallo '}.get(lang[0], 'Hello ') + each for each in text]"
    pipeline = batched("text, lang", result, {"text": ["a"], "lang": ["en"]})
    asked = [{"text": [text], "lang": [lang]} for text, lang in (("a", "en"), ("b", "de")) * 2]
    assert together(pipeline, *asked) == [["Hello a"], ["Hallo b"]] * 2


def test_a_request_without_its_optional_mask_is_not_padded(batched):
    result = "x.mean(1) if mask is None else (x * mask).sum(1) / mask.sum(1)"
    sample = ROWS | {"mask": [[1, 1, 1], [1, 1, 0]]}
    pipeline = batched("x, mask=None", result, sample, pad=PAD | {"mask": 0})
    assert together(pipeline, {"x": [[4.0] * 2]}, {"x": [[1.0] * 4]}) == [[4], [1]]


def test_rows_that_say_their_own_lengths_can_be_padded(batched):
    result = "np.float32([row[:n].mean() for row, n in zip(x, lengths)])"
    pipeline = batched("x, lengths", result, ROWS | {"lengths": [3, 2]}, pad=PAD, max_size=2)
    asked = [{"x": [[float(n)] * n], "lengths": [n]} for n in (3, 4)]
    assert together(pipeline, *asked) == [[3], [4]]
    assert metric(pipeline.metrics(), "stage_runs_total") == 1


def test_nothing_is_padded_past_what_was_proved(batched):
    pipeline = batched("x", "x[:, -600:].sum(1)", ROWS, pad=PAD)
    assert together(pipeline, *({"x": np.ones((1, n))} for n in (700, 800))) == [[600], [600]]


def test_a_flag_in_floats_hides_no_leak(start, model):
    body = "m = ReduceMean<axes=[1]>(x) big = Greater(m, far) y = Cast<to=1>(big)"
    path = model(f"g (float[N,L] x) => (y) <float far = {{1e9}}> {{ {body} }}")
    with pytest.raises(ConfigError, match="ReduceMean node 'm'"):
        start({"model": path, "batching": {"pad": PAD}})
