"""What the tests of batching share, whether the pipeline or a stage joins the rows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stageline.pipeline import StageError
from tests.support.models import assert_same, floats
from tests.support.observe import eventually, metric, settled

WAITS = {"max_size": 4, "max_wait": "1h"}  # only a full batch goes
TABLE = floats(50, 3)
GATHER = "g (int64[N,L] i) => (y, z) <int64 one = {1}> { z = Add(i, one) y = Gather(w, z) }"


def queue_up(pipeline, *requests):
    for request in requests:
        for name, value in request.items():
            pipeline.set_input(name, value)
        pipeline.run()


def assert_no_rows_mix(pipeline, count, timeout, before=lambda seed: None):
    """Threads ask GATHER for rows of TABLE, in mixed shapes. Some requests are bad or impatient."""

    def ask(seed):
        random = np.random.default_rng(seed)
        i = random.integers(0, 49 + (seed % 9 == 0), (random.integers(1, 13), 1 + seed % 3))
        before(seed)
        try:
            result = pipeline.infer({"i": i}, timeout=timeout if seed % 7 == 0 else None)
        except TimeoutError:
            assert seed % 7 == 0
        except StageError:
            assert i.max() == 49
        else:
            assert_same(result, [TABLE[i + 1], i + 1])

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(ask, range(count)))
    assert metric(pipeline.metrics(), "requests_total") == count
    eventually(lambda: settled(pipeline))
