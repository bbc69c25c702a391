"""Tiny language models and other models with state, and plain loops over the unsplit files.

A decoder's token ids are bytes, followed by three special tokens. Both families get the same
weights from a seed, so in fp32 they give the same tokens.
"""

import json
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from examples import smollm
from stageline.pipeline.core.ort import open_session
from stageline.pipeline.core.plan import Device, Part, Placement
from stageline.pipeline.core.state import Holding
from stageline.pipeline.graph.decoder import find_decoder, fitted
from stageline.pipeline.graph.decoding import for_decoding
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.graph.split import save
from stageline.pipeline.stages import load_stage
from stageline.pipeline.stages.stage import ArrayOutputs
from stageline.pipeline.stages.step import FED, LOGITS, NOTHING, STEP, TOKENS, Action, Step
from tests.support import models
from tests.support.backends import on_the_standin

SPECIAL = {"<|pad|>": 256, "<|start|>": 257, "<|end|>": 258}
PAD, START, END = SPECIAL.values()
VOCABULARY = 259
HIDDEN, HEADS, KV_HEADS, HEAD_SIZE = 64, 4, 2, 16
PRINTABLE = range(32, 127)

TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m.role + '\\n' + m.content + eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
)


def cut(layer):
    """The `until` that ends a stage with this layer, counted from 0, in any model here."""
    return f"layers.{layer}"


def write_decoder(
    folder,
    family="fused",
    *,
    precision="fp32",
    merged=False,
    layers=4,
    context=256,
    seed=0,
    alphabet=PRINTABLE,
    ends=False,
):
    """Writes a Llama with random weights as an exporter would, and returns its model.onnx.

    "fused" is like onnxruntime-genai's builder and "plain" like Optimum, with `merged` in one If.
    "standard" is like the plain one, with ONNX's own Attention and RotaryEmbedding.
    Greedy answers keep to `alphabet`. They have no END, unless `ends` makes it a likely token.
    """
    assert family == "plain" or not merged, "only the plain family can be merged"
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": layers,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000,
    }
    tokens = {"bos_token_id": START, "eos_token_id": END, "pad_token_id": PAD}
    names = dict(zip(["pad_token", "bos_token", "eos_token"], SPECIAL, strict=True))
    dtype = {"fp32": np.float32, "fp16": np.float16, "int4": np.float32}[precision]
    weights = {k: w.astype(dtype) for k, w in _weights(layers, seed, alphabet, ends).items()}

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    files = {"tokenizer": _tokenizer(), "tokenizer_config": names}
    if family == "fused":
        model = smollm.build(weights, config, int4=precision == "int4")
        files["genai_config"] = smollm.genai_config(config | tokens)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    else:
        model = _plain(weights, config, int4=precision == "int4", merged=merged, family=family)
        files |= {"config": config | tokens, "generation_config": tokens}
        names["chat_template"] = TEMPLATE
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def chat_ids(messages):
    """The prompt that the template and the tokenizer make of a conversation."""
    turns = ([START, *f"{m['role']}\n{m['content']}".encode(), END, *b"\n"] for m in messages)
    return [*(token for turn in turns for token in turn), START, *b"assistant\n"]


def text_of(ids):
    return bytes(token for token in ids if token < PAD).decode(errors="replace")


def through_end(ids):
    """As much of an answer as comes before its first END, and that."""
    return ids[: ids.index(END) + 1] if END in ids else ids


def plain_loop(path, prompt, count):
    """The next `count` greedy tokens, END or not, after a text or a list of token ids."""
    session = _session(Path(path).read_bytes())
    new = list(prompt.encode() if isinstance(prompt, str) else prompt)
    pasts, held, answer = None, 0, []
    for _ in range(count):
        logits, pasts = decoder_step(session, [new], [[1] * (held + len(new))], pasts)
        held, new = held + len(new), [int(logits[0, -1].argmax())]
        answer += new
    return answer


def decoder_step(session, ids, mask, pasts=None):
    """One run of an unsplit decoder: its logits, and the pasts for the next run."""
    ids, mask = np.array(ids, np.int64), np.array(mask, np.int64)
    inputs = {x.name: x for x in session.get_inputs()}
    names = [name for name in inputs if name.startswith("past_key_values.")]
    feeds = {
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :],
        "use_cache_branch": np.array([pasts is not None]),
    }
    if pasts is None:
        dtype = np.float16 if "float16" in inputs[names[0]].type else np.float32
        pasts = [np.zeros((len(ids), KV_HEADS, 0, HEAD_SIZE), dtype)] * len(names)
    feeds |= zip(names, pasts, strict=True)
    logits, *presents = session.run(None, {name: feeds[name] for name in inputs})
    return logits, presents


class OneStage:
    """A whole decoder as one stage in this process, which a test hands its steps."""

    def __init__(self, kind, path, rows, context, **settings):
        model = load_model(str(path))
        found = find_decoder(model)
        decoder = fitted(found, model := for_decoding(model, found))
        decoder = replace(decoder, cache=[replace(x, head_size=HEAD_SIZE) for x in decoder.cache])
        save(model.graph.model, path := Path(path).with_name("decoding.onnx"))
        ends = [each.name for each in model.inputs], [each.name for each, _ in model.outputs]
        holding = Holding(*ends, (), decoder, rows, context)
        part = Part(str(path), [STEP, FED], [TOKENS, LOGITS], holding=holding)
        placement = Placement(Device(kind.removesuffix("-standin")), cores=[], **settings)
        with on_the_standin() if kind == "cuda-standin" else nullcontext():
            self.stage = load_stage(part, placement)
        self.ran = []

    def step(self, rows, tokens, width):
        """The logits."""
        step, kept = Step(Action.SHOW, rows, tokens, width).encode(), ArrayOutputs()
        self.ran.append(self.stage.run([step, NOTHING], kept))
        return kept.arrays[1]

    def close(self):
        self.stage.close()


def write_recurrent(path, *, layers=3, seed=0):
    """`x` [batch, 8] to `y`, with a state `h.N` that `next_h.N` feeds in each layer.

    Layer 1 has the batch on axis 1 of its state. States are never forgotten, so that a step which
    was lost or doubled shows in all later results.
    """
    graph, x, states = smollm.Graph(), "x", {}
    for layer in range(layers):
        name, old, new = cut(layer), f"h.{layer}", f"next_h.{layer}"
        weight, turn = (models.floats(8, 8, seed=[seed, layer, i]) for i in range(2))
        states[layer] = [1, "batch", 8] if layer == 1 else ["batch", 8]
        turned = graph.add("MatMul", [old, np.linalg.qr(turn).Q], f"{name}.turned")
        graph.add("Add", [turned, graph.add("MatMul", [x, weight / 3], f"{name}.input")], new)
        rows = graph.add("Squeeze", [new, [0]], f"{name}.rows") if layer == 1 else new
        x = graph.add("Sin", [rows], name)
    return _write_stateful(path, graph, x, states, states)


def write_growing(path, *, layers=2, seed=0):
    """As `write_recurrent`, but each state [batch, steps, 8] gains a step with each request."""
    graph, x = smollm.Graph(), "x"
    for layer in range(layers):
        name, weight = cut(layer), models.floats(8, 8, seed=[seed, layer]) / 3
        step = graph.add("Unsqueeze", [x, [1]], f"{name}.step")
        steps = graph.add("Concat", [f"h.{layer}", step], f"next_h.{layer}", axis=1)
        # Summing the running sums weighs each step by its age, so their order matters.
        sums = graph.add("CumSum", [steps, 1], f"{name}.sums")
        mean = graph.add("ReduceMean", [sums], f"{name}.mean", axes=[1], keepdims=0)
        x = graph.add("Sin", [graph.add("MatMul", [mean, weight], f"{name}.mixed")], name)
    old, new = ({n: ["batch", steps, 8] for n in range(layers)} for steps in ("past", "total"))
    return _write_stateful(path, graph, x, old, new)


STATE = {"tensors": {"h.*": "next_h.*"}}  # the `state` key for both of these models


def state_loop(path, xs):
    """The `y` for each `x` of one sequence."""
    session = _session(Path(path).read_bytes())
    sizes, ys = {"batch": len(xs[0]), "past": 0}, []
    shapes = {h.name: [sizes.get(s, s) for s in h.shape] for h in session.get_inputs()[1:]}
    states = [np.zeros(shape, np.float32) for shape in shapes.values()]
    for x in xs:
        y, *states = session.run(None, {"x": x, **dict(zip(shapes, states, strict=True))})
        ys.append(y)
    return ys


@lru_cache(8)
def _session(content):
    """Keyed by content, since tests write other weights to the same path."""
    return open_session(content)


def _write_stateful(path, graph, last, old, new):
    def floats(shapes):
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]

    graph.add("Neg", [last], "y")
    inputs = floats({"x": ["batch", 8]} | {f"h.{n}": shape for n, shape in old.items()})
    outputs = floats({"y": ["batch", 8]} | {f"next_h.{n}": shape for n, shape in new.items()})
    proto = helper.make_graph(graph.nodes, "stateful", inputs, outputs, graph.initializers())
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(proto, ir_version=9, opset_imports=opsets), path)
    return path


def _tokenizer():
    # A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others from U+0100.
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    vocabulary = {chr(256 + hidden.index(b) if b in hidden else b): b for b in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": text, "special": True, **flags} for text, i in SPECIAL.items()]
    return {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary | SPECIAL, "merges": []},
    }


def _weights(layers, seed, alphabet, ends):
    random = np.random.default_rng(seed)
    # The table is the head too, so a token with a short row is never the likeliest.
    lengths = np.full((VOCABULARY, 1), 0.2)
    lengths[list(alphabet)], lengths[END] = 1, 1.15 if ends else 0.2
    weights = {
        "embed_tokens.weight": random.standard_normal((VOCABULARY, HIDDEN)) * lengths,
        # Mixed signs keep a token from predicting itself.
        "norm.weight": random.choice([-0.4, 0.4], HIDDEN),
    }
    kv = KV_HEADS * HEAD_SIZE
    # Queries and keys are long enough for attention to pick tokens, not to average them.
    matrices = {
        "self_attn.q_proj": (HIDDEN, HIDDEN, 2),
        "self_attn.k_proj": (kv, HIDDEN, 2),
        "self_attn.v_proj": (kv, HIDDEN, 1),
        "self_attn.o_proj": (HIDDEN, HIDDEN, 1.5),
        "mlp.gate_proj": (96, HIDDEN, 1),
        "mlp.up_proj": (96, HIDDEN, 1),
        "mlp.down_proj": (HIDDEN, 96, 1.5),
    }
    for layer in range(layers):
        for name, (rows, columns, gain) in matrices.items():
            weight = random.normal(0, gain / columns**0.5, (rows, columns))
            weights[f"layers.{layer}.{name}.weight"] = weight
        for name in "input_layernorm", "post_attention_layernorm":
            weights[f"layers.{layer}.{name}.weight"] = random.uniform(0.8, 1.2, HIDDEN)
    return weights


def _plain(weights, config, *, int4, merged, family):
    info, dtype = helper.make_tensor_value_info, weights["norm.weight"].dtype
    inputs, outputs = smollm.signature(config, dtype, HEAD_SIZE)
    inputs.insert(2, info("position_ids", TensorProto.INT64, ["batch_size", "sequence_length"]))
    for grown in inputs[1], *outputs[1:]:
        for dimension in grown.type.tensor_type.shape.dim:
            if dimension.dim_param == "total_sequence_length":
                dimension.dim_param = "past_sequence_length + sequence_length"

    graph = _plain_graph(weights, config, int4=int4, cached=True, standard=family == "standard")
    if merged:
        first = _plain_graph(weights, config, int4=int4, cached=False)
        branches = {
            "then_branch": helper.make_graph(graph.nodes, "with_past", [], outputs),
            "else_branch": helper.make_graph(first.nodes, "no_past", [], outputs),
        }
        inputs.append(info("use_cache_branch", TensorProto.BOOL, [1]))
        graph.nodes, graph.weights = [], graph.weights | first.weights
        graph.add("If", ["use_cache_branch"], *(output.name for output in outputs), **branches)
    proto = helper.make_graph(graph.nodes, "llama", inputs, outputs, graph.initializers())
    opsets = [helper.make_opsetid("", 23 if family == "standard" else 18)]
    opsets += [helper.make_opsetid(smollm.MICROSOFT, 1)] * int4
    return helper.make_model(proto, ir_version=9, opset_imports=opsets)


def _plain_graph(weights, config, *, int4, cached, standard=False):
    graph, dtype = smollm.Graph(), weights["norm.weight"].dtype
    add, number, kind = graph.add, dtype.type, helper.np_dtype_to_tensor_dtype(dtype)

    def linear(x, name, source=None):
        weight = weights[f"{source or name}.weight"]
        if not int4:
            return add("MatMul", [x, weight.T], name)
        form = {"N": len(weight), "K": weight.shape[1], "bits": 4, "block_size": smollm.BLOCK}
        inputs = [x, *smollm.quantize(weight)]
        return add("MatMulNBits", inputs, name, domain=smollm.MICROSOFT, **form)

    def norm(x, name):
        mean = add("ReduceMean", [add("Pow", [x, number(2)], f"{name}.square"), [-1]], f"{name}.ms")
        mean = add("Add", [mean, number(config["rms_norm_eps"])], f"{name}.padded")
        x = add("Div", [x, add("Sqrt", [mean], f"{name}.rms")], f"{name}.unit")
        return add("Mul", [x, weights[f"{name}.weight"]], name)

    def heads(x, name, count):
        x = add("Reshape", [linear(x, name), [0, 0, count, HEAD_SIZE]], f"{name}.split")
        return add("Transpose", [x], f"{name}.heads", perm=[0, 2, 1, 3])

    def rotate(x, name):
        if standard:
            return add("RotaryEmbedding", [x, "cos_cache", "sin_cache", "position_ids"], name)
        low = add("Slice", [x, [0], [HEAD_SIZE // 2], [3]], f"{x}.low")
        high = add("Slice", [x, [HEAD_SIZE // 2], [HEAD_SIZE], [3]], f"{x}.high")
        turned = add("Concat", [add("Neg", [high], f"{x}.negated"), low], f"{x}.turned", axis=3)
        terms = [add("Mul", [x, "Cos"], f"{x}.cos"), add("Mul", [turned, "Sin"], f"{x}.sin")]
        return add("Add", terms, name)

    def remember(x, name):
        """The whole cache, with each of its heads repeated for the queries that share it."""
        pasts = [f"past_key_values.{name}"] * cached
        x = add("Concat", [*pasts, x], f"present.{name}", axis=2)
        x = add("Unsqueeze", [x, [2]], f"cache.{name}.grouped")
        x = add("Expand", [x, [1, 1, HEADS // KV_HEADS, 1, 1]], f"cache.{name}.repeated")
        return add("Reshape", [x, [0, HEADS, -1, HEAD_SIZE]], f"cache.{name}")

    def attention(x, layer):
        name = f"layers.{layer}.self_attn"
        q = rotate(heads(x, f"{name}.q_proj", HEADS), f"{name}.q")
        if standard:
            k = rotate(heads(x, f"{name}.k_proj", KV_HEADS), f"{name}.k")
            v, parts = heads(x, f"{name}.v_proj", KV_HEADS), (f"{layer}.key", f"{layer}.value")
            inputs = [q, k, v, "bias", *(f"past_key_values.{part}" for part in parts)]
            x = add("Attention", inputs, f"{name}.mixed", *(f"present.{part}" for part in parts))
            return project(x, name)
        k = remember(rotate(heads(x, f"{name}.k_proj", KV_HEADS), f"{name}.k"), f"{layer}.key")
        v = remember(heads(x, f"{name}.v_proj", KV_HEADS), f"{layer}.value")
        x = add("MatMul", [q, add("Transpose", [k], f"{name}.kt", perm=[0, 1, 3, 2])], f"{name}.qk")
        x = add("Add", [add("Mul", [x, number(HEAD_SIZE**-0.5)], f"{x}.scaled"), "bias"], f"{x}.b")
        x = add("MatMul", [add("Softmax", [x], f"{name}.shares"), v], f"{name}.mixed")
        return project(x, name)

    def project(x, name):
        x = add("Transpose", [x], f"{name}.tokens", perm=[0, 2, 1, 3])
        return linear(add("Reshape", [x, [0, 0, HIDDEN]], name), f"{name}.o_proj")

    def feed_forward(x, name):
        gate, up = linear(x, f"{name}.gate_proj"), linear(x, f"{name}.up_proj")
        gate = add("Mul", [gate, add("Sigmoid", [gate], f"{name}.sigmoid")], f"{name}.silu")
        return linear(add("Mul", [gate, up], name), f"{name}.down_proj")

    def size(x, axis, name):
        return add("Gather", [add("Shape", [x], f"{name}.shape"), axis], name)

    past = size("past_key_values.0.key", 2, "past") if cached else add("Identity", [0], "none")
    total = add("Add", [past, size("input_ids", 1, "new")], "total")
    rows = add("Unsqueeze", [add("Range", [past, total, 1], "queries"), [1]], "rows")
    causal = add("LessOrEqual", [add("Range", [0, total, 1], "keys"), rows], "causal")
    mask = add("Cast", ["attention_mask"], "mask", to=TensorProto.BOOL)
    seen = add("And", [causal, add("Unsqueeze", [mask, [1, 2]], "columns")], "seen")
    add("Where", [seen, number(0), np.finfo(dtype).min], "bias")

    positions = add("Cast", ["position_ids"], "positions", to=TensorProto.FLOAT)
    rates = np.tile(smollm.frequencies(config), 2).astype(np.float32)
    angles = add("Mul", [add("Unsqueeze", [positions, [1, 3]], "places"), rates], "angles")
    for op in "Cos", "Sin":
        add("Cast", [add(op, [angles], f"{op}.float")], op, to=kind)

    if standard:
        angles = np.outer(np.arange(config["max_position_embeddings"]), smollm.frequencies(config))
        graph.weights["cos_cache"] = np.cos(angles).astype(dtype)
        graph.weights["sin_cache"] = np.sin(angles).astype(dtype)

    x = add("Gather", [weights["embed_tokens.weight"], "input_ids"], "embedded")
    for layer in range(config["num_hidden_layers"]):
        name = cut(layer)
        x = add("Add", [x, attention(norm(x, f"{name}.input_layernorm"), layer)], f"{name}.middle")
        y = feed_forward(norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
        x = add("Add", [x, y], name)
    linear(norm(x, "norm"), "logits", "embed_tokens")
    return graph
