import itertools

import numpy as np
import pytest

from stageline.pipeline.runtime.batcher import Batcher
from stageline.pipeline.runtime.request import Request


def request(tag, *shapes):
    return Request([np.zeros(shape) for shape in shapes], print, tag=tag)


def taken(batcher):
    batch = batcher.take(hungry=False, now=np.inf)
    return batch and [piece.request.tag for piece in batch.pieces]


@pytest.mark.parametrize("width", [1, 2])
def test_a_large_request_takes_turns_with_one_of_any_shape(width):
    batcher = Batcher(max_size=4, max_wait=0, depth=4)
    batcher.add(request(1, (400, width)))
    batcher.add(request(2, (1, 1)))
    assert [taken(batcher) for _ in range(3)] == [[1], [2], [1]]


def test_requests_that_cannot_be_joined_keep_their_turn():
    batcher, tags = Batcher(max_size=4, max_wait=0, depth=4), itertools.count(1)
    for shapes in [(2,), (1,)], [(1,), (1,)], [(2,), (1,)]:
        batcher.add(request(next(tags), *shapes))
    assert [taken(batcher) for _ in range(4)] == [[1], [2], [3], None]


def test_a_request_that_has_failed_is_cut_no_further():
    batcher, large = Batcher(max_size=4, max_wait=0, depth=4), request(1, (400,))
    batcher.add(large)
    large.answer, large.inputs = ValueError(), ()
    assert [taken(batcher) for _ in range(2)] == [[1], None]
