from itertools import pairwise

import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.partition.assign import Cut, assign
from stageline.pipeline.partition.costs import Costs, Speed
from stageline.pipeline.partition.search import balance

LINE = """g (float[N] x) => (float[N] last) <float w = {2}> {
    first = Abs(x)  [the_neg] second = Neg(first)  third = Exp(second)  last = Sin(third)
    dead = Cos(x)
}"""


def cut(path, *untils, **costs):
    """The tensors that each stage writes. Nodes cost 1, unless `costs` names their output."""
    model = load_model(str(path))
    speed = Speed([costs.get(node.outputs[0].name, 1) for node in model.graph.nodes])

    def share(row, positions):
        table = Costs(model.graph, row, model.specs, {}, [speed])
        best = balance([table.seconds(speed)] * len(positions), table.places)
        return [row[start:end] for start, end in pairwise(table.places.at[best.bounds])]

    cuts = [Cut(f"s{i}", until.split()) for i, until in enumerate(untils)]
    stages = assign(model.graph, cuts, model.specs, share)
    return [" ".join(node.outputs[0].name for node in stage) for stage in stages]


def test_a_cut_is_at_a_tensor_or_a_node(model):
    assert cut(model(LINE), "second", "") == ["first second", "third last"]
    assert cut(model(LINE), "the_neg", "last") == ["first second", "third last"]


def test_a_stage_takes_only_what_its_names_need(model):
    path = model("g (float[N] x) => (y) { a = Abs(x) b = Neg(x) c = Exp(x) y = Sum(a, b, c) }")
    assert cut(path, "b", "") == ["b", "a c y"]
    assert cut(path, "c a", "") == ["a c", "b y"]


def test_measured_cuts_balance_the_time_and_mix_with_named_ones(model):
    assert cut(model(LINE), "", "", first=3) == ["first", "second third last"]
    assert cut(model(LINE), "", "third", "", third=2) == ["first second", "third", "last"]


def test_a_measured_cut_keeps_shape_arithmetic_with_its_reader(model):
    path = model("g (float[N] x) => (y) { a = Abs(x) s = Shape(a) b = Neg(a) y = Reshape(b, s) }")
    assert cut(path, "", "", a=10, s=1, b=5, y=6) == ["a", "s b y"]


def test_a_measured_cut_does_not_part_a_node_from_its_activation(model):
    path = model("g (float[N] x) => (y) { a = Exp(x) b = Relu(a) c = Exp(b) y = Relu(c) }")
    assert cut(path, "", "", b=0, y=0) == ["a b", "c y"]


SEQUENCE = """g (float[4] x) => (y) <int64 i = {0}> {
    a = Abs(x)  s = SplitToSequence(a)  e = SequenceAt(s, i)  y = Neg(e)
}"""


def test_what_cannot_cross_moves_a_measured_cut_and_refuses_a_named_one(model):
    assert cut(model(SEQUENCE), "", "", a=2, s=5, e=5) == ["a", "s e y"]
    with pytest.raises(ConfigError, match=r"'s' cannot cross a cut.*cut at 'e'"):
        cut(model(SEQUENCE), "s", "")


@pytest.mark.parametrize("until", ["s", "more", "x"])
def test_the_advice_is_a_cut_that_no_sequence_crosses(model, until):
    path = model(
        """g (float[4] x) => (y) <int64 i = {0}> {
        s = SequenceConstruct(x)  more = SequenceInsert(s, x)  first = SequenceAt(s, i)
        all = ConcatFromSequence<axis=0>(more)  y = Concat<axis=0>(first, all) }"""
    )
    with pytest.raises(ConfigError, match=r"\['first', 'all'\]"):
        cut(path, until, "")
    assert cut(path, "first all", "") == ["s more first all", "y"]


def test_no_cut_is_advised_where_a_sequence_lasts_to_the_end(model):
    path = model("g (float[4] x) => (y) { s = SplitToSequence(x) y = SequenceLength(s) }")
    with pytest.raises(ConfigError, match="cut before it, or use fewer stages"):
        cut(path, "s", "")


@pytest.mark.parametrize(
    ("untils", "message"),
    [
        (["secnod", ""], "stage 's0'.*did you mean 'second'"),
        (["x", ""], "is an input or a constant; cut at something computed, like 'second'"),
        (["w", ""], "is an input or a constant"),
        (["dead", ""], "leads to no output"),
        (["second", "second", ""], "'s1' would be empty.*cut at 'third' or later"),
        (["third", "first", ""], "put the cuts in order"),
        (["last", ""], "'s1' would be empty: nothing is left after stage 's0'"),
        (["first", "third"], "'s1' is the last"),
    ],
)
def test_an_impossible_cut_is_refused_with_the_nearest_that_works(model, untils, message):
    with pytest.raises(ConfigError, match=message):
        cut(model(LINE), *untils)


def test_a_cut_inside_a_branch_is_refused(model):
    path = model(
        """g (bool c, float[N] x) => (y) {
        z = If(c) <then_branch = t () => (float[N] inner) { inner = Abs(x) },
                   else_branch = e () => (float[N] other) { other = Neg(x) }>
        y = Exp(z) }"""
    )
    with pytest.raises(ConfigError, match="inside the body of a If; cut at 'z'"):
        cut(path, "inner", "")


def test_measured_cuts_keep_quantized_groups_whole_and_copy_a_shared_dequantize(model):
    path = model(
        """g (float[N] x) => (y) <float s = {0.1}, uint8 z = {128}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  a = Sigmoid(d)
        aq = QuantizeLinear(a, s, z)  ad = DequantizeLinear(aq, s, z)  b = Add(ad, d)
        bq = QuantizeLinear(b, s, z)  y = DequantizeLinear(bq, s, z) }"""
    )
    for heavy in "d", "a", "aq":
        assert cut(path, "", "", **{heavy: 50, "b": 50}) == ["q d a aq", "d@1 ad b bq y"]
