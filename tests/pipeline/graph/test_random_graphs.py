"""Random graphs at random cuts give the same outputs, and the cost tables add up."""

import tempfile
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stageline.pipeline.graph.graph import reads, writes
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.graph.split import cut_out, save_part
from stageline.pipeline.partition.assign import Cut, assign
from stageline.pipeline.partition.costs import Costs, Speed
from tests.support.models import assert_same, floats, reference, write

# Each reads {a} or {b} and writes {y}, all of which are N x 20.
RECIPES = [
    "{y} = Add({a}, {b})",
    "{y} = Tanh({a})",
    "{y} = Identity({a})",
    "{y}t = Transpose(w) {y} = MatMul({a}, {y}t)",
    "{y} = MatMul({a}, v)",
    "{y}s = Shape({a}) {y}f = Flatten<axis=0>({a}) {y} = Reshape({y}f, {y}s)",
    "{y}l, {y}r = Split<axis=1>({a}) {y} = Concat<axis=1>({y}r, {y}l)",
    "{y}q = QuantizeLinear({a}, scale) {y} = DequantizeLinear({y}q, scale)",
    "{y}s = SplitToSequence<axis=1>({a}) {y} = ConcatFromSequence<axis=1>({y}s)",
    "{y} = local.twice({a})",
    """{y} = If(flag) <then_branch = t () => (float[?,20] {y}p) {{ {y}p = Sub({a}, row) }},
        else_branch = e () => (float[?,20] {y}q) {{ {y}q = local.twice({b}) }}>""",
    """{y} = Loop(two, "", {a}) <body = b (int64 i, bool go, float[?,20] {y}c) =>
        (bool {y}g, float[?,20] {y}n) {{ {y}g = Identity(go)
        {y}z = Mul({y}c, {b}) {y}n = Sin({y}z) }}>""",
]
FUNCTIONS = """
<domain: "local", opset_import: ["": 17, "local": 1]> twice (u) => (t) { t = local.plus(u, u) }
<domain: "local", opset_import: ["": 17]> plus (l, r) => (s) { s = Add(l, r) }"""


@st.composite
def graphs(draw):
    names, body = ["x"], []
    for i in range(draw(st.integers(2, 9))):
        a, b = names[-1 - draw(st.integers(0, len(names) - 1))], draw(st.sampled_from(names))
        body.append(draw(st.sampled_from(RECIPES)).format(y=f"t{i}", a=a, b=b))
        names.append(f"t{i}")
    outputs = sorted({names[-1], *draw(st.sets(st.sampled_from(names[1:]), max_size=3))})
    head = f"g (float[N,20] x, bool flag) => ({', '.join(outputs)})"
    constants = "<int64 two = {2}, float scale = {0.0625}>"
    return f"{head} {constants} {{ {' '.join(draw(st.permutations(body)))} }} {FUNCTIONS}"


def load(text, folder):
    weights = {"w": floats(20, 20) / 4, "v": floats(20, 20, seed=1) / 4, "row": floats(20)}
    return load_model(str(write(folder / "whole.onnx", text, **weights)))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(graphs(), st.data())
def test_random_cuts_of_random_graphs_give_the_same_outputs(text, data):
    with tempfile.TemporaryDirectory() as folder:
        model = load(text, Path(folder))
        graph = model.graph
        ends = [v.name for node in graph.nodes[:-1] for v in writes(node) if v.name[1:].isdigit()]
        chosen = data.draw(st.sets(st.sampled_from(ends), max_size=4)) if ends else ()
        cuts = [*(Cut(name, [name]) for name in ends if name in chosen), Cut("last")]
        parts = [
            save_part(graph, cut_out(graph, row, model.specs), Path(folder, f"{i}.onnx"))
            for i, row in enumerate(assign(graph, cuts, model.specs, None))
        ]
        for rows, flag in (1, True), (3, False):
            request = {"x": floats(rows, 20), "flag": np.array(flag)}
            values = dict(request)
            for part in parts:
                outputs = reference(part.path, {name: values[name] for name in part.inputs})
                values |= zip(part.outputs, outputs, strict=True)
            assert_same([values[name] for _, name in model.outputs], reference(model.path, request))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(graphs())
def test_the_cost_tables_agree_with_counting_each_run_of_nodes(text):
    with tempfile.TemporaryDirectory() as folder:
        model = load(text, Path(folder))
    graph = model.graph
    sizes = {value: 2**i for i, value in enumerate([*graph.inputs, *model.specs])}
    free = Speed([0] * len(graph.nodes), seconds_per_byte=1)
    costs = Costs(graph, graph.nodes, model.specs, sizes, [free])
    assert all(a < b for a, b in pairwise(costs.places.at))
    for (i, start), (j, end) in combinations(enumerate(costs.places.at), 2):
        run = graph.nodes[start:end]
        written = {value for node in run for value in writes(node)}
        later = {v for node in graph.nodes[end:] for v in reads(node)}
        later |= {value for _, value in graph.outputs}
        moved = {value for node in run for value in reads(node)} - written | written & later
        assert costs.weights[i, j] == sum(graph.weights_of(run).values())
        assert costs.seconds(free)[i, j] == sum(sizes.get(value, 0) for value in moved)
    for place, crossing in zip(costs.places.at, costs.crossing, strict=True):
        made = {value for node in graph.nodes[:place] for value in writes(node)}
        read = {value for node in graph.nodes[place:] for value in reads(node)}
        under_way = (made | {*graph.inputs}) & read | made & {value for _, value in graph.outputs}
        assert crossing == sum(sizes.get(value, 0) for value in under_way)
