"""Plans for language models, whose parts are run here by a plain loop."""

from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from stageline.common.errors import ConfigError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.core.ort import open_session
from stageline.pipeline.partition.costs import Speed
from stageline.pipeline.planner.planner import make_plan, make_reference
from stageline.pipeline.planner.profiler import NodeProfiler
from stageline.pipeline.planner.sample import sample_of
from stageline.pipeline.tools.build import build
from tests.support import decoders
from tests.support.decoders import cut, write_decoder

TWO = [{"until": cut(0)}, {}]


@pytest.fixture
def planned(tmp_path):
    numbers = count()

    def plan(model, make=make_plan, **keys):
        (folder := tmp_path / f"plan{next(numbers)}").mkdir()
        return make(configure({"model": model, "generate": {}} | keys), folder)

    return plan


@pytest.fixture
def write(tmp_path):
    def written(family="fused", change=None, **options):
        path = write_decoder(tmp_path / "model", family, **{"layers": 2} | options)
        if change:
            change((model := onnx.load(path)).graph)
            onnx.save(model, path)
        return path

    return written


def last_logits(plan, *chunks):
    decoder, held = plan.decoder, 0
    sessions = [(stage.part, open_session(stage.part.path)) for stage in plan.stages]
    tensors = {c.present: np.zeros((1, c.heads, 0, c.head_size), c.dtype) for c in decoder.cache}
    for ids in chunks:
        positions = range(held, held := held + len(ids))
        values = {"tokens": [ids], "mask": [[1] * held], "positions": [positions], "one": [1]}
        tensors = {c.past: tensors[c.present] for c in decoder.cache}
        tensors |= {each.name: np.array(values[each.role], each.dtype) for each in decoder.inputs}
        for part, session in sessions:
            results = session.run(part.outputs, {name: tensors[name] for name in part.inputs})
            tensors |= zip(part.outputs, results, strict=True)
    return tensors[decoder.logits]


def assert_like_the_file(plan, reference):
    found, expected = (last_logits(each, [5, 80, 7], [40, 41]) for each in (plan, reference))
    assert found.dtype == np.float32
    assert expected.shape == (1, 2, decoders.VOCABULARY)
    error = np.abs(found[:, -1] - expected[:, -1]).max()
    assert error <= plan.decoder.rounding * np.abs(expected).max()
    return found


def assert_cache_stays(plan):
    for each in plan.decoder.cache:
        (home,) = [stage for stage in plan.stages if each.present in stage.part.outputs]
        assert each.past in home.part.inputs
        assert not any(each.present in stage.part.inputs for stage in plan.stages)


def rename(graph, old, new):
    for value in [*graph.input, *graph.output]:
        value.name = new if value.name == old else value.name
    for names in (each for node in graph.node for each in (node.input, node.output)):
        names[:] = [new if name == old else name for name in names]


def after_head(*nodes):
    def change(graph):
        graph.node[-1].output[0] = "raw"
        graph.node.extend(nodes)

    return change


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(value))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int4"])
@pytest.mark.parametrize("family", ["fused", "plain", "merged"])
def test_a_cut_decoder_gives_the_last_logits_of_its_file(planned, write, family, precision):
    merged = family == "merged"
    path = write("plain" if merged else family, precision=precision, merged=merged)
    plan, reference = planned(path, stages=TWO), planned(path, make_reference)
    assert assert_like_the_file(plan, reference).shape[1] == 1
    assert_cache_stays(plan)

    decoder, original = plan.decoder, reference.decoder
    assert decoder.padding == original.padding == ("right" if family == "fused" else "left")
    assert decoder.merged == original.merged == merged
    assert (decoder.vocabulary, decoder.context) == (decoders.VOCABULARY, 256)
    assert [(c.dtype, c.heads, c.head_size, c.in_place) for c in decoder.cache] == 4 * [
        ("float32", decoders.KV_HEADS, decoders.HEAD_SIZE, family == "fused")
    ]
    assert {spec.dtype.name for spec in plan.outputs} == {"float32"}
    assert reference.stages[0].part.path == str(path)
    assert original.cache[0].dtype == ("float16" if precision == "fp16" else "float32")
    assert [each.role for each in original.inputs].count("one") == merged
    assert "use_cache_branch" not in [spec.name for spec in plan.inputs]


@pytest.mark.parametrize(
    ("nodes", "positions"),
    [
        ([("Tanh", ["raw"], ["capped"]), ("Mul", ["one", "capped"], ["logits"])], 1),
        ([("CumSum", ["raw", "axis"], ["logits"])], 2),
    ],
)
def test_the_head_is_sliced_only_if_positions_stay_apart(planned, write, nodes, positions):
    constants = constant("one", np.float32(1)), constant("axis", np.int64(1))
    path = write(change=after_head(*constants, *(helper.make_node(*each) for each in nodes)))
    assert assert_like_the_file(planned(path), planned(path, make_reference)).shape[1] == positions


@pytest.mark.parametrize(("axis", "in_place"), [(0, True), (2, False), (-2, False)])
def test_a_layer_whose_length_is_read_does_not_work_in_place(planned, write, axis, in_place):
    change = after_head(
        constant("axis", np.int64(axis)),
        helper.make_node("Shape", ["past_key_values.0.key"], ["shape"]),
        helper.make_node("Gather", ["shape", "axis"], ["size"]),
        helper.make_node("Cast", ["size"], ["bias"], to=TensorProto.FLOAT),
        helper.make_node("Add", ["raw", "bias"], ["logits"]),
    )
    plan = planned(write(change=change), stages=TWO)
    first = [c.in_place for c in plan.decoder.cache if ".0." in c.past]
    assert first == [in_place] * 2
    assert sum(c.in_place for c in plan.decoder.cache) == 2 + 2 * in_place
    assert "past_key_values.0.key" in plan.stages[1].part.inputs


def test_other_outputs_are_dropped(planned, write):
    hidden = helper.make_tensor_value_info(cut(0), TensorProto.FLOAT, None)
    plan = planned(write(change=lambda graph: graph.output.append(hidden)))
    assert len(plan.outputs) == 5


def add_input(name):
    return lambda graph: graph.input.append(helper.make_tensor_value_info(name, 1, [1]))


def drop_cache(graph):
    for i, value in enumerate(graph.input):
        rename(graph, value.name, value.name.replace("past_key_values", f"other{i}"))


def fix_length(graph):
    graph.input[-1].type.tensor_type.shape.dim[2].dim_value = 8


def hide_attention(graph):
    node = next(node for node in graph.node if "present.0.key" in node.output)
    node.output[1] = "inner"
    graph.node.append(helper.make_node("Neg", ["inner"], ["present.0.key"]))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda graph: rename(graph, "input_ids", "x"), "no decoder.*remove `generate`"),
        (drop_cache, "no decoder with a cache.*text-generation-with-past"),
        (add_input("encoder_hidden_states"), "'encoder_hidden_states'.*encoder-decoder"),
        (add_input("past_conv.1"), "'past_conv.1' is the state of a convolution"),
        (add_input("token_type_ids"), "no value for its input 'token_type_ids'"),
        (lambda graph: rename(graph, "present.1.key", "k"), "no output 'present.1.key'"),
        (fix_length, r"has to be floats of \[batch, heads, tokens, head_size\]"),
        (hide_attention, "only some of its layers use GroupQueryAttention"),
    ],
)
def test_other_models_are_refused_before_the_tokenizer_is_missed(planned, write, change, problem):
    path = write(change=change)
    path.with_name("tokenizer.json").unlink()
    with pytest.raises(ConfigError, match=problem):
        planned(path)


def test_the_graph_alone_gives_the_head_size_and_bounds_the_context(planned, write):
    path = write(context=48)
    path.with_name("genai_config.json").write_text('{"model": {"context_length": 1000}}')
    decoder = planned(path).decoder
    assert (decoder.context, decoder.cache[0].head_size) == (48, decoders.HEAD_SIZE)
    with pytest.raises(ConfigError, match="max_context: 49 is more than the 48 tokens"):
        planned(path, generate={"max_context": 49})


def test_a_cut_amid_a_cache_is_refused_with_one_that_works(planned, write):
    path = write("plain")
    with pytest.raises(ConfigError, match=r"'past_key_values\.0\.key'.* cut at '") as refusal:
        planned(path, stages=[{"until": "present.0.key"}, {}])
    assert_cache_stays(planned(path, stages=[{"until": str(refusal.value).split("'")[-2]}, {}]))


def test_measured_cuts_never_part_a_cache(planned, write, monkeypatch):
    def speed(profiler, *_):
        """All the time is on either side of the first cache, where it would be best to cut."""
        slow = "present.0.key", "cache.0.key.grouped"
        return Speed([float(node.outputs[0].name in slow) for node in profiler._graph.nodes])

    monkeypatch.setattr(NodeProfiler, "speed", speed)
    assert_cache_stays(planned(write("plain"), devices=["cpu", "cpu"]))


def test_the_cache_counts_in_each_stages_memory(planned, write):
    path = write()  # each of its two layers keeps 1 MiB
    with pytest.raises(ConfigError, match=r"2\.0MiB of cache.*`max_context` or `max_sequences`"):
        planned(path, stages=[{"memory": "2MiB"}])
    planned(path, stages=[{"memory": "2MiB"}], generate={"max_sequences": 8})

    plan = planned(path, stages=[{"memory": "1.9MiB"}] * 2)
    assert [sum("present" in name for name in s.part.outputs) for s in plan.stages] == [2, 2]
    with pytest.raises(ConfigError, match=r"no cuts fit.*`max_context` or `max_sequences`"):
        planned(path, stages=[{"memory": "1.9MiB"}] * 2, generate={"max_sequences": 32})


def test_the_sample_is_one_decoding_step_of_a_group(planned, write):
    keys = {"model": write("plain"), "stages": TWO, "generate": {"max_sequences": 6}}
    plan = planned(**keys)
    sample = sample_of(plan, configure(keys))
    assert [(name, a.dtype) for name, a in sample.items()] == [
        (s.name, s.dtype) for s in plan.inputs
    ]
    past = sample["past_key_values.0.key"].shape[2]
    assert sample["input_ids"].shape == (3, 1)
    assert sample["attention_mask"].shape == (3, past + 1)
    assert sample["position_ids"].tolist() == [[past]] * 3


@pytest.mark.parametrize("with_weights", [True, False])
def test_a_bundle_holds_the_decoder_and_its_tokenizer(planned, write, tmp_path, with_weights):
    path, bundle = write(precision="int4"), tmp_path / "model.stageline"
    build(configure({"model": str(path), "stages": TWO, "generate": None}), bundle, with_weights)
    plan, direct = planned(bundle, generate={"max_context": 9}), planned(path, stages=TWO)
    assert plan.decoder == direct.decoder
    assert plan.text == replace(direct.text, tokenizer=plan.text.tokenizer) != direct.text
    assert Path(plan.text.tokenizer).read_bytes() == Path(direct.text.tokenizer).read_bytes()
    assert_like_the_file(plan, planned(path, make_reference))
    assert configure(bundle).generate
    with pytest.raises(ConfigError, match=r"generate\.tokenizer: this is settled"):
        planned(bundle, generate={"tokenizer": "other.json"})
    with pytest.raises(ConfigError, match="257 is more than the 256 tokens"):
        planned(bundle, generate={"max_context": 257})


@pytest.mark.parametrize(
    ("keys", "place"),
    [
        ({"state": decoders.STATE}, "state"),
        ({"batching": {}}, "batching"),
        ({"outputs": {"y": "stage0.logits"}}, "outputs"),
        ({"shapes": {"input_ids": [1, 1]}}, "shapes"),
        ({"sample": {"input_ids": [[1]]}}, "sample"),
        ({"stages": [{"python": "steps.py:first"}, {}]}, r"stages\[0\]\.python"),
        ({"stages": [{"model": "own.onnx"}], "model": None}, r"stages\[0\]\.model"),
        ({"stages": [{"inputs": {"input_ids": "ids"}}]}, r"stages\[0\]\.inputs"),
    ],
)
def test_generate_refuses_keys_that_it_has_no_use_for(keys, place):
    with pytest.raises(ConfigError, match=f"{place}: `generate` .*; remove this"):
        configure({"model": "model.onnx", "generate": None} | keys)


def test_the_context_ends_where_the_graph_changes_its_rotary_table(planned, write):
    def long_rope(graph):
        attention = next(node for node in graph.node if node.op_type == "GroupQueryAttention")
        text = """g () => () {
            size = Shape<start=1>(attention_mask)
            short = Constant<value_int=48>()
            long = Greater(size, short)
            chosen = If(long) <then_branch = a () => (float[?,?] x) { x = Neg("COS") },
                               else_branch = b () => (float[?,?] y) { y = Identity("COS") }>
        }"""
        graph.node.extend(onnx.parser.parse_graph(text.replace("COS", attention.input[7])).node)
        attention.input[7] = "chosen"

    path = write(change=long_rope)
    assert planned(path).decoder.context == 48
    with pytest.raises(ConfigError, match="max_context"):
        planned(path, generate={"max_context": 49})


def test_a_sliding_window_gets_a_cache_of_every_position(planned, write):
    def ring(graph):
        attention = next(node for node in graph.node if node.op_type == "GroupQueryAttention")
        attention.attribute.append(helper.make_attribute("sliding_window_cache", 1))
        attention.attribute.append(helper.make_attribute("local_window_size", 64))

    part = Path(planned(write(change=ring)).stages[0].part.path).read_bytes()
    assert b"local_window_size" in part and b"sliding_window_cache" not in part
