import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stageline.client import Result
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.layouts import LayoutCache, next_answers
from stageline.proto.messages import read_tensors
from stageline.proto.writer import MessageWriter
from tests.proto.test_messages import numbers, strings

arrays = st.dictionaries(st.sampled_from("abc"), numbers | strings, min_size=1)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(arrays, st.integers(0, 200), st.integers(0, 255))
def test_a_cached_layout_reads_a_changed_message_as_the_parser_does_or_not_at_all(inputs, at, byte):
    writer, layout = MessageWriter.of_request(inputs.items(), shared=False), LayoutCache()
    layout.store(lambda: writer, inputs, inputs.values())
    plain = all(array.dtype.kind in "fiu" for array in inputs.values())
    assert bool(layout.views(writer.join())) == plain
    changed = bytearray(writer.join())
    changed[at % len(changed)] = byte
    if views := layout.views(bytes(changed)):
        parsed = read_tensors(pb.StreamRequest.FromString(changed).inputs)
        assert tuple(parsed) == layout.names
        for ours, right in zip(views, parsed.values(), strict=True):
            np.testing.assert_array_equal(ours, right, strict=True)


def test_answers_keep_their_ids_shapes_and_types_whatever_came_before():
    layout, x = LayoutCache(), np.arange(6, dtype=np.int32).reshape(2, 3)
    given = [(1, x), (127, x + 1), (128, x), (129, x.T), (130, x.T.view(np.float32)), (1 << 40, x)]
    for id, array in given:
        (answer,) = next_answers(
            MessageWriter.of_response(Result(id, "y", [array]), True).messages(), layout
        )
        assert answer.id == id and answer["y"].flags.writeable
        np.testing.assert_array_equal(answer["y"], array, strict=True)
