"""Plans with `state`: which tensors pair up, how they start, and where cuts fall."""

from itertools import count

import numpy as np
import onnx
import pytest

from stageline.common.errors import ConfigError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.core.state import StateTensor
from stageline.pipeline.partition.costs import Speed
from stageline.pipeline.planner.planner import make_plan, make_reference
from stageline.pipeline.planner.profiler import NodeProfiler
from stageline.pipeline.planner.sample import sample_of
from stageline.pipeline.tools.build import build
from tests.support.decoders import STATE, cut, write_growing, write_recurrent

ROWS = ("x", 0)
H = {"tensors": {"h": "next"}}
ADD = "next = Add(h, x) y = Neg(next)"
APPEND = "next = Concat<axis=1>(h, x) y = Neg(x)"
WINDOW = """
    all = Concat<axis=1>(h, x)
    from = Constant<value_ints=[-4]>() to = Constant<value_ints=[999]>()
    axis = Constant<value_ints=[1]>()
    next = Slice(all, from, to, axis) y = Neg(all)
"""


@pytest.fixture
def planned(tmp_path):
    numbers = count()

    def plan(model, state=STATE, make=make_plan, **keys):
        (folder := tmp_path / f"plan{next(numbers)}").mkdir()
        return make(configure({"model": model, "state": state} | keys), folder)

    return plan


@pytest.fixture
def write(tmp_path):
    def written(body, x="b, 8", h="b, 8", next=None):
        text = f"""<ir_version: 9, opset_import: ["": 17]>
            g (float[{x}] x, float[{h}] h) => (float[?, ?] y, float[{next or h}] next)
            {{{body}}}"""
        onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
        return path

    return written


def names(specs):
    return [spec.name for spec in specs]


def homes(plan):
    """For each pair, the stages that read or write either tensor."""
    ends = [{each.input, each.output} for each in plan.state]
    return [
        {s.name for s in plan.stages if own & {*s.part.inputs, *s.part.outputs}} for own in ends
    ]


@pytest.mark.parametrize("make", [make_plan, make_reference])
def test_patterns_pair_tensors_whose_batch_follows_the_input(planned, tmp_path, make):
    plan = planned(write_recurrent(tmp_path / "m.onnx"), make=make, stages=[{"until": cut(0)}, {}])
    assert plan.state == (
        StateTensor("h.0", "next_h.0", "float32", (ROWS, 8)),
        StateTensor("h.1", "next_h.1", "float32", (1, ROWS, 8)),
        StateTensor("h.2", "next_h.2", "float32", (ROWS, 8)),
    )
    assert (names(plan.given), names(plan.returned)) == (["x"], ["y"])


def test_the_sample_has_zeros_for_state(planned, tmp_path):
    keys = {"model": write_growing(tmp_path / "m.onnx"), "state": STATE}
    keys |= {"shapes": {"x": [3, 8], "h.1": [3, 2, 8]}, "sample": {"h.0": [[[1] * 8]]}}
    sample = sample_of(planned(**keys), configure(keys))
    assert [a.shape for a in sample.values()] == [(3, 8), (3, 0, 8), (3, 2, 8)]
    assert sample["x"].all() and not sample["h.1"].any()


@pytest.mark.parametrize(
    ("body", "shapes", "start"),
    [
        (ADD, {"x": "?, 8", "h": "?, 8"}, (ROWS, 8)),
        (ADD, {"x": "b, t", "h": "b, t"}, (ROWS, ("x", 1))),
        (APPEND, {"h": "b, ?"}, (ROWS, 0)),
        (APPEND, {"x": "b, t", "h": "b, t"}, (ROWS, 0)),
        (APPEND, {"h": "b, past", "next": "b, total"}, (ROWS, 0)),
        (APPEND.replace("1", "0"), {"x": "t, 8", "h": "t, 8"}, (0, 8)),
        (ADD, {"x": "1, 8", "h": "?, 8"}, (1, 8)),
        ("y = MatMul(x, h) next = Neg(h)", {"x": "?, 1", "h": "?, 8"}, (1, 8)),
    ],
)
def test_a_trial_settles_what_declarations_leave_open(planned, write, body, shapes, start):
    assert planned(write(body, **shapes), H).state[0].start == start


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (WINDOW, {"h": "b, ?"}),
        (WINDOW, {"h": "b, old", "next": "b, new"}),
        (ADD, {"h": "b, ?"}),
        (ADD, {"x": "?, 1", "h": "?, ?"}),
        (ADD, {"x": "b, 1", "h": "b, old", "next": "b, new"}),
    ],
)
def test_a_shape_in_doubt_is_refused_until_it_is_given(planned, write, body, shapes):
    path = write(body, **shapes)
    with pytest.raises(ConfigError, match=r"first shape of 'h'.*`shapes: \{h: \[\?, \?\]\}`"):
        planned(path, H)
    assert planned(path, H, shapes={"h": [1, 8]}).state[0].start == (1, 8)


@pytest.mark.parametrize(
    ("tensors", "keys", "problem"),
    [
        ({"hh.*": "next_h.*"}, {}, r"'hh\.\*' matches no input.*'h\.[012]'"),
        ({"h.*": "next_g.*"}, {}, r"'next_g\.0' is neither.*did you mean 'next_h\.0'"),
        ({"h.*": "next_h.0"}, {}, r"needs as many `\*`"),
        ({"h.0": "next_h.1"}, {}, r"is float32\[batch, 8\], but 'next_h\.1' is float32\[1, "),
        ({"h.0": "y", "h.2": "y"}, {}, r"'y' would feed both 'h\.0' and 'h\.2'"),
        ({"x": "y", "h.*": "next_h.*"}, {}, "every input is state"),
        ({"h.0": "y"}, {"outputs": {"z": "stage0.y"}}, r"outputs\.z: 'y' is state"),
        ({"h.0": "next_h.0"}, {"shapes": {"h.0": [1, 9]}}, r"shapes: input 'h\.0' must be"),
        ({"h.0": "next_h.0"}, {"batching": {"pad": {"x": 0}}}, "`batching.pad` would change"),
    ],
)
def test_wrong_pairs_are_refused(planned, tmp_path, tensors, keys, problem):
    with pytest.raises(ConfigError, match=problem):
        planned(write_recurrent(tmp_path / "m.onnx"), {"tensors": tensors}, **keys)


@pytest.mark.parametrize(
    ("rows", "start"), [("1", 1), ("len(audio)", ("audio", 0)), ("2 * len(audio)", None)]
)
def test_a_batch_that_an_earlier_stage_decides_is_followed_or_refused(
    planned, write, tmp_path, rows, start
):
    script = tmp_path / "s.py"
    script.write_text(f"import numpy\ndef f(audio): return {{'x': numpy.ones(({rows}, 8), 'f')}}")
    keys = {
        "stages": [{"python": f"{script}:f"}, {"model": write(ADD)}],
        "sample": {"audio": [1] * 3},
    }
    if start:
        assert planned(None, H, **keys).state[0].start == (start, 8)
    else:
        with pytest.raises(ConfigError, match="an earlier stage decides the size 'b'"):
            planned(None, H, **keys)


def test_an_ordinary_output_has_to_be_left(planned, tmp_path):
    (script := tmp_path / "s.py").write_text("def f(x, h):\n    return {'next': h + x}\n")
    with pytest.raises(ConfigError, match="every output is state"):
        planned(None, H, stages=[{"python": f"{script}:f"}], sample={"x": [1], "h": [0]})


def test_each_stage_of_a_chain_may_have_state(planned, write, tmp_path):
    (script := tmp_path / "steps.py").write_text(
        "def count(value, seen, sums=None):\n"
        "    return {'z': value, 'seen': seen + 1, 'more': sums + value[0]}\n"
    )
    stages = [
        {"name": "first", "model": write(ADD)},
        {"name": "second", "model": write(ADD), "inputs": {"x": "first.y", "h": "g"}},
        {"name": "count", "python": f"{script}:count"},
    ]
    tensors = {"h": "next", "g": "second.next", "seen": "seen", "sums": "more"}
    keys = {"sample": {"x": np.ones((2, 8)), "seen": [0]}, "shapes": {"sums": [8]}}
    plan = planned(None, {"tensors": tensors}, stages=stages, **keys)
    assert [(each.input, each.dtype, each.start) for each in plan.state] == [
        ("h", "float32", (ROWS, 8)),
        ("g", "float32", (ROWS, 8)),
        ("seen", "int64", (1,)),
        ("sums", "float32", (8,)),
    ]
    assert (names(plan.given), names(plan.returned)) == (["x"], ["z"])
    assert plan.wires(plan.stages[2])["value"] == "second.y"
    written = {
        t: (s.name, n) for s in plan.stages for t, n in zip(s.writes, s.part.outputs, strict=True)
    }
    results = dict(zip(names(plan.outputs), plan.results, strict=True))
    assert [written[results[each.output]] for each in plan.state] == [
        ("first", "next"),
        ("second", "next"),
        ("count", "seen"),
        ("count", "more"),
    ]


def test_two_stages_cannot_both_feed_one_state(planned, write):
    with pytest.raises(ConfigError, match="two stages read 'h' and write 'next'"):
        planned(None, H, stages=[{"model": write(ADD)}] * 2)


def test_state_may_come_from_a_later_stage_and_beside_named_outputs(planned, write):
    stages = [
        {"name": "first", "model": write(ADD)},
        {"name": "last", "model": write(ADD), "inputs": {"h": "first.y"}},
    ]
    plan = planned(None, {"tensors": {"h": "last.y"}}, stages=stages, outputs={"y": "first.y"})
    assert names(plan.returned) == ["y"]
    assert plan.results[names(plan.outputs).index(plan.state[0].output)] in plan.stages[1].writes


def test_measured_cuts_part_a_pair_only_if_they_must(planned, write, tmp_path, monkeypatch):
    def speed(profiler, *_):
        """All the time is within one pair's nodes, where it would be best to cut."""
        slow = "layers.1.turned", "next_h.1"
        return Speed([float(node.outputs[0].name in slow) for node in profiler._graph.nodes])

    monkeypatch.setattr(NodeProfiler, "speed", speed)
    plan = planned(write_recurrent(tmp_path / "m.onnx"), devices=["cpu", "cpu"])
    assert list(map(len, homes(plan))) == [1, 1, 1]
    assert homes(planned(write(ADD), H, devices=["cpu", "cpu"])) == [{"stage0", "stage1"}]


def test_a_bundle_settles_its_tensors_but_not_the_limits(planned, tmp_path):
    keys = {"model": str(write_growing(tmp_path / "m.onnx")), "state": STATE}
    keys |= {"sample": {"x": [[1] * 8]}, "shapes": {"h.1": [1, 2, 8]}}
    build(configure(keys), bundle := tmp_path / "m.stageline", with_weights=True)
    plan = planned(bundle, {"max_sequences": 2})
    assert plan.state == planned(**keys).state
    assert sample_of(plan, configure(bundle))["h.1"].shape == (1, 2, 8)
    for state, place in (H, r"state\.tensors"), (None, "state"):
        with pytest.raises(ConfigError, match=f"{place}: this is settled"):
            planned(bundle, state)
    with pytest.raises(ConfigError, match="generate: this is settled"):
        configure({"model": bundle, "generate": None})
