import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

from stageline.common.arrays import DTYPES, STRING
from stageline.common.errors import InputError
from stageline.proto import json as module

NUMBERS = [dtype for dtype in DTYPES.values() if dtype != STRING]


@pytest.mark.parametrize("dtype", NUMBERS)
@settings(derandomize=True, deadline=None, max_examples=15)
@given(data=arrays.st.data())
def test_any_array_comes_back_from_strict_json(dtype, data):
    array = data.draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=0, max_dims=3)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_AT_ONCE", 4)
        text = module.write({"a": array})
    value = json.loads(text, parse_constant=pytest.fail)["a"]
    np.testing.assert_array_equal(module.read_array(value, dtype), array, strict=True)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        *[(text, "int64") for text in ["[true]", "[1.0]", '["1"]', "[null]", "[{}]", "[NaN]"]],
        *[(text, "float32") for text in ["[true]", '["1.5"]', '["nan"]', "[1e39]", "[1e999]"]],
        ("[NaN, 1e39]", "float32"),
        (f"[{10**400}]", "float64"),
        ("[70000]", "float16"),
        ("[-1]", "uint64"),
        ("[256]", "uint8"),
        ("[1]", "bool"),
        ("[1]", "object"),
        ("[NaN]", "object"),
        ("[[1], 2]", "int8"),
        ("[[], [1]]", "int8"),
        ("[" * 33 + "]" * 33, "int8"),
    ],
)
def test_no_value_is_guessed_or_wrapped(text, dtype):
    value = module.read_object(f'{{"a": {text}}}'.encode())["a"]
    with pytest.raises((ValueError, OverflowError)):
        module.read_array(value, np.dtype(dtype))


def test_rows_of_an_empty_output_count_towards_the_limit():
    assert module.write(np.empty((2, 0))) == b"[[],[]]"
    with pytest.raises(InputError, match="binary"):
        module.write(np.empty((1 << 30, 0)))
