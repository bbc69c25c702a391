"""Small models with their right answers. Many run as one model, for one compiler run."""

import re
import sys
import warnings
from collections import defaultdict
from contextlib import closing
from functools import cache
from itertools import cycle
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from stageline.pipeline.core.ort import open_session
from stageline.pipeline.core.plan import Device, Part, Placement
from stageline.pipeline.kernels.codegen.source import C_TYPES
from stageline.pipeline.kernels.codegen.tiles import tiled
from stageline.pipeline.kernels.operators import OPERATORS
from stageline.pipeline.kernels.program import Target
from stageline.pipeline.stages.segments import SegmentedStage
from stageline.pipeline.stages.stage import DeviceInfo
from tests.support import models
from tests.support.backends import Loaded


class Case(NamedTuple):
    """A model, its inputs and its right answers."""

    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list | None = None  # None: whatever ONNX Runtime gives
    tolerances: tuple = ()  # relative and absolute, for each element

    def answers(self):
        return self.expected or open_session(self.model.SerializeToString()).run(None, self.feeds)

    def check(self, actual, tolerance):
        if not self.tolerances:
            return models.assert_same(actual, self.answers(), tolerance)
        for ours, right in zip(actual, self.expected, strict=True):
            if right.dtype.kind == "f":
                rtol, atol = np.add(self.tolerances, 2e-3 * (right.dtype == np.float16))
                np.testing.assert_allclose(ours, right, rtol, atol, strict=True)
            else:
                np.testing.assert_array_equal(ours, right, strict=True)
        return None

    def save(self, folder):
        onnx.save(self.model, folder / "case.onnx")
        return folder / "case.onnx"


class Weight(NamedTuple):
    """An array that `case` puts into the model, and does not feed."""

    array: np.ndarray


def weight(*shape):
    return Weight(models.floats(*shape, seed=len(shape)) / 2)


def case(body, opset=17, **values):
    """A tuple is the shape of a random input, an array is an input, and the rest are weights."""
    feeds, weights = {}, {}
    for seed, (name, value) in enumerate(values.items()):
        if isinstance(value, Weight):
            weights[name] = value.array
        elif isinstance(value, tuple | np.ndarray):
            feeds[name] = models.floats(*value, seed=seed) if isinstance(value, tuple) else value
        else:
            weights[name] = np.array(value)
            weights[name] = np.float32(value) if weights[name].dtype == float else weights[name]
    body = body if " = " in body else f"y = {body}"
    types = (onnx.helper.np_dtype_to_tensor_dtype(array.dtype) for array in feeds.values())
    names = (onnx.TensorProto.DataType.Name(code).lower() for code in types)
    inputs = ", ".join(f"{dtype}[] {name}" for dtype, name in zip(names, feeds, strict=True))
    outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d*\b", body)))
    text = f"case ({inputs}) => ({outputs}) {{ {body} }}"
    return Case(" ".join(body.split()), models.parse(text, opset=opset, **weights), feeds)


@cache
def node_tests():
    """ONNX's own, of the operators and the types that GPU stages have."""
    if "LpPool" not in OPERATORS:  # its answers take a third of the time that collecting does
        sys.modules[f"{collect_testcases.__module__}.lppool"] = ModuleType("lppool")
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases()
    newest = _newest_opset()
    cases = []
    for test in tests:
        graph, (inputs, outputs) = test.model.graph, test.data_sets[0]
        arrays = [_array(each) for each in [*inputs, *outputs]]
        if len(graph.node) != 1 or graph.node[0].domain or graph.node[0].op_type not in OPERATORS:
            continue
        if all(each is not None and each.dtype in C_TYPES for each in arrays):
            test.model.opset_import[0].version = min(test.model.opset_import[0].version, newest)
            feeds = dict(zip((value.name for value in graph.input), arrays, strict=False))
            tolerances = test.rtol, max(test.atol, 1e-6)
            cases.append(Case(test.name, test.model, feeds, arrays[len(inputs) :], tolerances))
    return cases


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value, order="C") if isinstance(value, np.ndarray | np.generic) else None


def _newest_opset():
    """Of those that ONNX Runtime loads, which may trail ONNX."""
    for opset in range(onnx.defs.onnx_opset_version(), 0, -1):
        if loads(case("Relu(x)", opset, x=(1,))):
            return opset
    raise AssertionError("ONNX Runtime loads nothing")


def loads(each):
    try:
        each.model.ir_version = 10
        return bool(open_session(each.model.SerializeToString(), optimize=False))
    except Exception:
        return False


def lower(each, folder, target=None):
    """The case's program, with no device."""
    with closing(
        SegmentedStage(Part(str(each.save(folder)), [], []), _NOWHERE, _NoDriver)
    ) as stage:
        lowering = stage.segments[0]._lowering
    return lowering.lower(list(each.feeds.values()), target or Target())


_NOWHERE = Placement(Device("opencl"), cores=[], strict=True)


class _NoDriver:
    """A driver that is enough to lower a graph, and runs nothing."""

    info, compiler, prelude, serial, libraries = DeviceInfo("", "", 0, ""), "", "", False, ()


def run_together(kind, cases, folder, tolerance=1e-5, runs=2, **settings):
    """Captures and replays. Returns the cases that are wrong, and those that ran on the CPU."""
    by_opset, wrong, on_cpu = defaultdict(list), {}, {}
    for each in cases:
        by_opset[each.model.opset_import[0].version].append(each)
    for opset, own in by_opset.items():
        joined = onnx.helper.make_graph([], "cases", [], [])
        feeds = {}
        for i, each in enumerate(own):
            graph = onnx.compose.add_prefix_graph(each.model.graph, f"{i}/")
            for position, node in enumerate(graph.node):
                node.name = f"{i}/{position} {each.name[:60]}"
            joined.MergeFrom(graph)
            feeds |= {f"{i}/{name}": array for name, array in each.feeds.items()}
        opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
        onnx.save(onnx.helper.make_model(joined, ir_version=10, opset_imports=opsets), folder / "m")
        with closing(Loaded(kind, folder / "m", **settings)) as stage:
            *_, outputs = (stage(feeds) for _ in range(runs))
        assert stage.modes[-1] != "capture"
        on_cpu |= {own[int(re.search(r"(\d+)/", why)[1])].name: why for why in stage.stage.on_cpu}
        outputs = iter(outputs)
        for each in own:
            try:
                judge = each._replace(expected=None, tolerances=()) if each.name in on_cpu else each
                judge.check([next(outputs) for _ in each.model.graph.output], tolerance)
            except AssertionError as error:
                wrong[each.name] = " ".join(str(error).split())[:300]
    return wrong, on_cpu


def run_every_tile(tiles, folder, precision):
    """A product and a convolution in each of them, on OpenCL."""
    product = case("p = MatMul(a, b) y = Add(p, c)", a=(13, 5), b=weight(5, 19), c=(19,))
    conv = case("Conv<pads=[1,1]>(x, w)", x=(1, 2, 7), w=(3, 2, 3))
    cases, turns = [product] * len(tiles) + [conv] * len(tiles), cycle(tiles)
    tolerance = 2e-3 if precision == "fp16" else 1e-5
    with mock.patch(
        "stageline.pipeline.kernels.codegen.products.tiled",
        lambda group, _: tiled(group, next(turns)),
    ):
        return run_together(
            "opencl", cases, folder, tolerance, 1, capture=False, precision=precision
        )
