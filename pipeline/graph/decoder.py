"""Recognises a decoder-only language model, and says how it is driven.

Exporters agree on the names of its inputs and outputs. What lies between is told by its operators.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import Dimension, TensorSpec
from stageline.pipeline.core.state import CacheTensor, Decoder, DecoderInput, Role
from stageline.pipeline.graph.graph import Graph, name_of
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.model import Model, about
from stageline.pipeline.graph.widening import has_float16

COPYING = "Cast", "Identity"

_ATTENTION = "GroupQueryAttention"
_ROLES: dict[str, Role] = {
    "input_ids": "tokens",
    "attention_mask": "mask",
    "position_ids": "positions",
    "num_logits_to_keep": "one",
    "logits_to_keep": "one",
    "use_cache_branch": "one",
}
_PAST, _PRESENT = (re.compile(f"{when}(?:_key_values)?([._].+)") for when in ("past", "present"))
_ROTARY_TABLES = {  # which input holds the cosines, with a row for each position
    ("com.microsoft", _ATTENTION): 7,
    ("com.microsoft", "RotaryEmbedding"): 2,
    ("", "RotaryEmbedding"): 1,
}
_QUANTIZED = frozenset(
    {"DynamicQuantizeMatMul", "MatMulBnb4", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits"}
    | {"DequantizeLinear", "QLinearMatMul", "QMoE"}
)
_EXPORT = (
    "export it with `optimum-cli export onnx --task text-generation-with-past`, or with "
    "onnxruntime-genai's builder"
)


def find_decoder(model: Model) -> Decoder:
    """The decoder as its graph describes it. An unknown context or head size is 0."""
    with about(model.source):
        _check_kind(model)
        cache = tuple(_find_cache(model))
        pasts = {each.past for each in cache}
        inputs = tuple(_input(spec) for spec in model.inputs if spec.name not in pasts)
        fused = {bool(_attention(model.graph, each.present)) for each in cache}
        if len(fused) > 1:
            raise ConfigError(
                f"only some of its layers use {_ATTENTION}, and the others need the opposite "
                f"padding; {_EXPORT}"
            )
        decoder = Decoder(
            inputs=inputs,
            cache=cache,
            logits="logits",
            padding="right" if True in fused else "left",
            vocabulary=_vocabulary(model),
            context=min(_table_lengths(model.graph), default=0),
            rounding=_rounding(model.graph),
            merged=bool(find_switch(model.graph)),
        )
    return fitted(decoder, model)


def fitted(decoder: Decoder, model: Model) -> Decoder:
    """With the inputs and the cache as `model` has them, which may be a rewritten one."""
    specs = {spec.name: spec for spec in model.inputs}
    values = {name_of(value): value for value in model.graph.inputs} | dict(model.graph.outputs)
    # The operator works in place on its keys and its values together, or on neither.
    copying = {
        values[each.present].producer()
        for each in decoder.cache
        if not _may_share(values[each.past], values[each.present])
    }
    cache = (
        replace(
            each,
            dtype=specs[each.past].dtype.name,
            in_place=values[each.present].producer() not in copying,
        )
        for each in decoder.cache
    )
    inputs = (each for each in decoder.inputs if each.name in specs)
    return replace(decoder, inputs=tuple(inputs), cache=tuple(cache))


def find_switch(graph: Graph) -> ir.Node | None:
    """The If of a merged decoder, whose first branch is the one that takes a past."""
    flags = (value for value in graph.inputs if value.name == "use_cache_branch")
    return next((node for flag in flags for node in flag.consumers() if node.op_type == "If"), None)


def _check_kind(model: Model) -> None:
    inputs, outputs = [each.name for each in model.inputs], dict(model.graph.outputs)
    if found := next((name for name in inputs if re.search("encoder|cross", name)), None):
        raise ConfigError(
            f"its input {found!r} shows it to be half of an encoder-decoder; `generate` needs a "
            "decoder-only model, so use one of those, or drive this one with `state`"
        )
    for role, name, found_names in ("input", "input_ids", inputs), ("output", "logits", outputs):
        if name not in found_names:
            raise ConfigError(
                f"it is no decoder, as it has no {role} {name!r}; remove `generate`, or if it is "
                f"a language model, {_EXPORT}"
            )
    if found := next((name for name in inputs if re.search("conv|ssm|recurrent", name)), None):
        raise ConfigError(
            f"its input {found!r} is the state of a convolution or a recurrence; `generate` keeps "
            "only attention's keys and values, so use a model without, or drive it with `state`"
        )
    if not any(map(_PAST.fullmatch, inputs)):
        raise ConfigError(
            f"it is no decoder with a cache, as it has no input like 'past_key_values.0.key'; "
            f"remove `generate`, or if it is a language model, {_EXPORT}"
        )


def _input(spec: TensorSpec) -> DecoderInput:
    if (role := _ROLES.get(spec.name)) is None:
        raise ConfigError(f"`generate` has no value for its input {spec.name!r}; {_EXPORT}")
    if role == "one":
        return DecoderInput(spec.name, role, spec.dtype.name, len(spec.shape or ()))
    if spec.shape is not None and list(map(_fixed, spec.shape)) != [0, 0]:
        raise ConfigError(
            f"its input {spec.name!r} is {spec}, but has to be [batch, tokens], both of any "
            f"size; {_EXPORT}"
        )
    return DecoderInput(spec.name, role, spec.dtype.name, 2)


def _find_cache(model: Model) -> Iterator[CacheTensor]:
    presents = {found[1]: s for s, _ in model.outputs if (found := _PRESENT.fullmatch(s.name))}
    for past in model.inputs:
        if not (found := _PAST.fullmatch(past.name)):
            continue
        if (present := presents.get(found[1])) is None:
            raise ConfigError(
                f"it has no output 'present{found[1]}' to feed its input {past.name!r}; {_EXPORT}"
            )
        sizes = list(map(_fixed, past.shape or ()))
        batch, heads, tokens, head_size = sizes if len(sizes) == 4 else (0, 0, 0, 0)
        if len(sizes) == 4 and (node := _attention(model.graph, present.name)):
            heads = heads or node.attributes.get_int("kv_num_heads", 0)
            head_size = head_size or _head_size(model, node)
        if batch or tokens or not heads or past.dtype.kind != "f" or past.dtype != present.dtype:
            raise ConfigError(
                f"its cache {past.name!r} is {past}, but has to be floats of [batch, heads, "
                f"tokens, head_size], for any batch and any number of tokens; {_EXPORT}"
            )
        yield CacheTensor(past.name, present.name, past.dtype.name, heads, head_size, False)


def _fixed(size: Dimension) -> int:
    return size if isinstance(size, int) else 0


def _attention(graph: Graph, present: str) -> ir.Node | None:
    """The GroupQueryAttention node that computes this output, if one does."""
    value: ir.Value | None = dict(graph.outputs)[present]
    while value is not None and (node := value.producer()) is not None:
        if node.op_type == "If":
            value = node.attributes["then_branch"].as_graph().outputs[node.outputs.index(value)]
        elif node.op_type in COPYING:
            value = node.inputs[0]
        else:
            return node if node.op_type == _ATTENTION else None
    return None


def _head_size(model: Model, attention: ir.Node) -> int:
    """From the width of the query, which holds the keys and values too if those are not given."""
    query, key, *_ = attention.inputs
    spec = query and (model.specs.get(query) or model.graph.annotations.get(query))
    heads = attention.attributes.get_int("num_heads", 1)
    heads += 0 if key else 2 * attention.attributes.get_int("kv_num_heads", 0)
    return _fixed(spec.shape[-1]) // heads if spec and spec.shape else 0


def _may_share(past: ir.Value, present: ir.Value) -> bool:
    """Whether both can be one buffer, which is longer than either."""
    node = present.producer()
    others = [reader for reader in past.consumers() if not _ignores_length(reader)]
    return others == [node] and others[0].op_type == _ATTENTION and not present.consumers()


def _ignores_length(reader: ir.Node) -> bool:
    """Whether it is a Shape of which only the batch, the heads or the head size are taken."""

    def takes_another(node: ir.Node) -> bool:
        index = _constant(node.inputs[1]) if node.op_type == "Gather" else None
        return index is not None and bool((index.numpy() % 4 != 2).all())

    is_shape = reader.op_type == "Shape" and not reader.attributes
    return is_shape and all(map(takes_another, reader.outputs[0].consumers()))


def _vocabulary(model: Model) -> int:
    spec = next(spec for spec, _ in model.outputs if spec.name == "logits")
    if not spec.shape or len(spec.shape) != 3 or not _fixed(spec.shape[2]):
        raise ConfigError(
            f"its logits are {spec}, but have to be [batch, tokens, vocabulary]; {_EXPORT}"
        )
    return _fixed(spec.shape[2])


def _table_lengths(graph: Graph) -> Iterator[int]:
    """The rows of each table in which it looks positions up.

    Phi's long rope picks another table past some length, for the whole batch and only for new
    tokens. An answer would then depend on its batch, so that length counts as the table's end.
    """
    positions = {value for value in graph.inputs if _ROLES.get(name_of(value)) == "positions"}
    for node in graph.model.graph.all_nodes():
        table = _ROTARY_TABLES.get((node.domain, node.op_type), len(node.inputs))
        if node.op_type in (*COPYING, "Reshape", "Unsqueeze") and node.inputs[0] in positions:
            positions.update(node.outputs)
        elif node.op_type == "Gather" and node.inputs[1] in positions:
            table = table if node.attributes.get_int("axis") else 0
        if table < len(node.inputs) and (rows := _constant(node.inputs[table])) is not None:
            yield _fixed(rows.shape.numpy()[0])
        if node.op_type == "Greater" and (length := _constant(node.inputs[1])) is not None:
            switches = any(each.op_type == "If" for each in node.outputs[0].consumers())
            if switches and node.inputs[0] in graph.shapes and length.numpy().min() > 1:
                yield int(length.numpy().min())


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def _rounding(graph: Graph) -> float:
    """Quantized products round their activations too, so a small change may grow at each layer."""
    if any(node.op_type in _QUANTIZED for node in graph.model.graph.all_nodes()):
        return 0.05
    return 0.01 if has_float16(graph) else 0.001
