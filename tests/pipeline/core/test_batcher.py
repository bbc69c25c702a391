import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stageline.common.arrays import ABSENT
from stageline.pipeline.core.batcher import Batcher
from stageline.pipeline.core.batching import Batching, Growth
from stageline.pipeline.runtime.request import Request

ROWS = Batching(max_size=4, max_wait=0, inputs=[0], outputs=[0])
PADDED = replace(ROWS, lengths=[[(0, 1)]], fills=[0], growths=[Growth(0, 1, 0, [1])], longest=[512])


def request(tag, *shapes):
    return Request([np.zeros(shape) for shape in shapes], print, tag=tag)


def taken(batcher):
    batch = batcher.take(hungry=False, now=np.inf)
    return batch and [piece.request.tag for piece in batch.pieces]


def emptied(batcher):
    return iter(lambda: batcher.take(hungry=True, now=np.inf), None)


def batches(rules, *each_inputs):
    batcher = Batcher(rules, depth=100)
    for tag, inputs in enumerate(each_inputs):
        batcher.add(Request(list(map(np.asarray, inputs)), print, tag=tag))
    return [[piece.request.tag for piece in batch.pieces] for batch in emptied(batcher)]


@pytest.mark.parametrize("width", [1, 2])
def test_a_large_request_takes_turns_with_one_of_any_shape(width):
    batcher = Batcher(ROWS, depth=4)
    batcher.add(request(1, (400, width)))
    batcher.add(request(2, (1, 1)))
    assert [taken(batcher) for _ in range(3)] == [[1], [2], [1]]


def test_the_end_of_a_large_request_joins_another_that_it_fits():
    assert batches(ROWS, [[0] * 6], [[0] * 2]) == [[0], [1, 0]]


def test_requests_that_cannot_be_joined_keep_their_turn():
    batcher, tags = Batcher(replace(ROWS, inputs=[0, 0]), depth=4), itertools.count(1)
    for shapes in [(2,), (1,)], [(1,), (1,)], [(2,), (1,)]:
        batcher.add(request(next(tags), *shapes))
    assert [taken(batcher) for _ in range(4)] == [[1], [2], [3], None]


def test_a_request_that_has_failed_is_cut_no_further():
    batcher, large = Batcher(ROWS, depth=4), request(1, (400,))
    batcher.add(large)
    large.answer, large.inputs = ValueError(), ()
    assert [taken(batcher) for _ in range(2)] == [[1], None]


def test_requests_join_only_if_their_inputs_without_rows_are_equal():
    values = [0.0], [-0.0], [0.0], [[0.0]], ABSENT, ABSENT
    joined = batches(replace(ROWS, inputs=[0, None]), *([[1], each] for each in values))
    assert joined == [[0, 2], [1], [3], [4, 5]]


def test_like_joins_like_and_no_batch_is_mostly_padding():
    lengths = 10, 40, 12, 9, 38, 400, 11, 13
    joined = batches(PADDED, *([np.ones((1, n))] for n in lengths))
    assert joined == [[0, 6, 3, 2], [1, 4, 7], [5]]


def test_rounding_leaves_few_shapes():
    rules, shapes = replace(PADDED, max_size=14, rounds=True), set()
    for rows, length in itertools.product(range(1, 15), range(1, 130)):
        shapes.add(rules.extent_of([rules.measure([np.empty((rows, length))])]))
    assert {rows for rows, _ in shapes} == {1, 2, 3, 4, 6, 8, 12, 14}
    assert {length for _, (length,) in shapes} == {16, 24, 32, 48, 64, 96, 128, 192}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 20)), max_size=9), st.booleans())
def test_each_request_gets_back_what_it_gave(shapes, rounds):
    """The second input and output have their rows along another axis, as a state may."""
    rules = replace(PADDED, inputs=[0, 1], outputs=[0, 1], fills=[-1, 0], rounds=rounds)
    batcher, numbers = Batcher(Batching.decode(rules.encode()), depth=100), itertools.count()
    requests = [
        Request([np.fromiter(numbers, int, np.prod(s)).reshape(s) for s in both], print)
        for both in ([(rows, length), (2, rows)] for rows, length in shapes)
    ]
    for each in requests:
        batcher.add(each)
    for batch in emptied(batcher):
        assert batch.extent.rows <= rules.max_size
        for piece, outputs in zip(batch.pieces, batch.deal(batch.join(), [0, 1]), strict=True):
            (own := piece.request).outputs[piece.index] = outputs
            if len(own.outputs) == own.pieces:
                own.answer = batch.rejoin(own, [0, 1])
    for each in requests:
        assert all(map(np.array_equal, each.answer, each.inputs))
