import os
from contextlib import closing

import numpy as np
import pytest

from stageline.pipeline.worker.region import MAX_BYTES
from stageline.pipeline.worker.slot import Slot
from tests.support.models import floats


@pytest.fixture
def slot():
    with closing(Slot.create(tensors=4)) as slot:
        yield slot


def resident(slot):
    return os.fstat(slot.fd).st_blocks * 512


def test_growth_reaches_other_processes_and_spares_their_views(slot):
    other = Slot(slot.fd, 4)
    slot.write([0], [floats(3)], keep=[])
    early = other.read(0)
    slot.write([1], [floats(1 << 20)], keep=[0])
    np.testing.assert_array_equal(other.read(1), floats(1 << 20))
    np.testing.assert_array_equal(early, floats(3))


def test_space_is_reused_except_where_a_tensor_is_kept(slot):
    slot.write([0, 1, 2], [floats(10_000, seed=seed) for seed in range(3)], keep=[])
    before = resident(slot)
    slot.write([3], [floats(10_000, seed=3)], keep=[0, 2])
    assert resident(slot) == before
    for tensor in 0, 2, 3:
        np.testing.assert_array_equal(slot.read(tensor), floats(10_000, seed=tensor))


def test_pages_go_back_once_requests_are_small_again(slot):
    large = np.ones(64 << 20, np.uint8)
    slot.write([0], [large], keep=[])
    slot.trim()
    assert resident(slot) > large.nbytes
    slot.write([0], [floats(3)], keep=[])
    slot.trim()
    assert resident(slot) < 1 << 20
    slot.write([0], [large], keep=[])
    assert slot.read(0).all()


def test_a_request_over_the_limit_is_refused_before_anything_is_allocated(slot):
    with pytest.raises(MemoryError, match="the limit is"):
        slot.reserve([0], [(np.dtype("uint8"), (MAX_BYTES,))], keep=[])
    assert resident(slot) < 1 << 20


def test_a_place_is_used_again_only_while_the_kept_tensors_lie_as_they_did(slot):
    stage, replica = Slot(slot.fd, 4), Slot(slot.fd, 4)
    for size, writer, made in (3, stage, 5), (3, replica, 99), (3, stage, 5), (500, stage, 5):
        slot.write([0], [floats(size)], keep=[])
        writer.write([1], [floats(made, seed=1)], keep=[0])
        np.testing.assert_array_equal(slot.read(0), floats(size))
        np.testing.assert_array_equal(slot.read(1), floats(made, seed=1))


def test_a_place_has_its_pages_again_after_they_were_given_back(slot):
    layouts = [(np.dtype("uint8"), (8 << 20,))]
    views = slot.reserve([0], layouts, keep=[])
    assert slot.reserve([0], layouts, keep=[]) is views
    Slot(slot.fd, 4).empty()
    slot.reserve([0], layouts, keep=[])
    assert resident(slot) > 8 << 20


def test_writers_in_two_regions_do_not_meet():
    with closing(Slot.create(tensors=3, regions=2)) as slot:
        slot.write([0], [floats(5)], keep=[])
        left, right = Slot(slot.fd, 3, 2), Slot(slot.fd, 3, 2)
        views = [
            *left.reserve([1], [(np.dtype("f"), (1 << 21,))], keep=[0], region=0),
            *right.reserve([2], [(np.dtype("f"), (1 << 21,))], keep=[0], region=1),
        ]
        for value, view in enumerate(views, 1):
            view[...] = value
        assert (slot.read(1) == 1).all() and (slot.read(2) == 2).all()
        np.testing.assert_array_equal(slot.read(0), floats(5))
        slot.empty()
        assert resident(slot) < 1 << 20
