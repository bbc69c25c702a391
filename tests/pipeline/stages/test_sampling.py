import numpy as np
import pytest

from stageline.pipeline.stages.sampling import sample
from stageline.pipeline.stages.step import NO_TOKEN, Sampling

SHARES = np.array([0.1, 0.4, 0.0, 0.3, 0.2])
with np.errstate(divide="ignore"):
    LOGITS = (np.log(SHARES) + 30).astype(np.float32)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-50}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1e300}, SHARES > 0),
        ({"temperature": 1, "top_k": 3}, [0, 4, 0, 3, 2]),
        ({"temperature": 1, "top_k": 2**62}, SHARES),
        ({"temperature": 1, "top_p": 0.6}, [0, 4, 0, 3, 0]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_they_are_likely(settings, weights):
    drawn = [sample(LOGITS, Sampling(**settings, seed=-1), position) for position in range(1500)]
    shares, wanted = np.bincount(drawn, minlength=5) / 1500, np.divide(weights, np.sum(weights))
    np.testing.assert_allclose(shares, wanted, atol=0.04)
    assert not shares[wanted == 0].any()


@pytest.mark.parametrize("bad", [[1, np.nan, 2], [1, np.inf], [-np.inf, -np.inf]])
def test_logits_that_are_no_numbers_give_no_token(bad):
    assert sample(np.float32(bad), Sampling(), 0) == NO_TOKEN
