"""Finds the requests for which a result depends on what was in memory before.

After an upgrade of ONNX Runtime, run all of ONNX's node tests this way, and add to `hazards.py`:

    GLIBC_TUNABLES=glibc.malloc.tcache_count=0 python -m tests.pipeline.graph.poison
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from itertools import combinations, product
from unittest import mock

import numpy as np
import onnx

from stageline.pipeline.core import ort
from stageline.pipeline.graph.guards.session import open_guarded

_M_PERTURB = -6  # has malloc fill each block with a byte of our choice
_libc = ctypes.CDLL(None)


def variants(arrays):
    """The arrays with one axis, or two that were equally long, made empty or of another size."""
    sizes = {(i, axis): n for i, array in enumerate(arrays) for axis, n in enumerate(array.shape)}
    pairs = [(a, b) for a, b in combinations(sizes, 2) if sizes[a] == sizes[b]]
    for axes, factor in product([*zip(sizes, strict=True), *pairs], (0, 1, 2)):
        new = sizes | {axis: sizes[axis] * factor + (factor == 1) for axis in axes}
        shapes = ([new[i, axis] for axis in range(a.ndim)] for i, a in enumerate(arrays))
        yield list(map(np.resize, arrays, shapes))


def without_arena(opener, model):
    """A session that takes each tensor from malloc."""
    plain = ort.onnxruntime.SessionOptions

    def options():
        made = plain()
        made.enable_cpu_mem_arena = made.enable_mem_pattern = False
        return made

    with mock.patch.object(ort.onnxruntime, "SessionOptions", options):
        return opener(model.SerializeToString())


def leaks(session, arrays):
    results = []
    with suppress(Exception):
        for byte in 0xBC, 0xBE:
            feeds = zip(session.get_inputs(), arrays, strict=True)
            _libc.mallopt(_M_PERTURB, byte)
            outputs = session.run(None, {end.name: _amid(array, byte) for end, array in feeds})
            results.append([output.tobytes() for output in outputs])
    _libc.mallopt(_M_PERTURB, 0)
    return len(results) == 2 and results[0] != results[1]


def _amid(array, byte):
    """A copy with poison on both sides, which shows a read beyond its ends."""
    memory = np.full(array.nbytes + 8192, byte, np.uint8)
    copy = memory[4096:-4096].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _try_node_test(case):
    arrays = [np.asarray(each) for each in case.data_sets[0][0]]
    for value in (*case.model.graph.input, *case.model.graph.output):
        value.type.tensor_type.ClearField("shape")
    session = without_arena(open_guarded, case.model)
    tried = list(variants(arrays))
    if not _survives(case.name, session, tried):
        for variant in tried:
            _survives(case.name, session, [variant])


def _survives(name, session, tried):
    """Prints those that leak. It takes a process, since some kernels crash or never return."""
    if not os.fork():
        for variant in tried:
            signal.alarm(3)
            if leaks(session, variant):
                print(name, [array.shape for array in variant], flush=True)
        os._exit(0)
    return not os.wait()[1]


if __name__ == "__main__":
    from onnx.backend.test.case.node import collect_testcases

    for case in collect_testcases(sys.argv[1] if sys.argv[1:] else None):
        is_text = any(
            end.type.tensor_type.elem_type == onnx.TensorProto.STRING
            for end in case.model.graph.output
        )
        if len(case.model.graph.node) == 1 and not is_text:
            with suppress(Exception):  # ONNX Runtime lacks the operator, or it takes no arrays
                _try_node_test(case)
