"""Rewrites a decoder so that it can be cut, and does no more in a step than generation needs."""

from dataclasses import replace

import numpy as np

from stageline.pipeline.core.state import Decoder
from stageline.pipeline.graph.decoder import COPYING, find_switch
from stageline.pipeline.graph.graph import Graph, all_writes, name_of, reads, spec_of
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.model import Model, about
from stageline.pipeline.graph.types import Specs, infer
from stageline.pipeline.graph.widening import analyse_again, widen

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT

_PRODUCTS = "MatMul", "MatMulBnb4", "MatMulNBits"
# What may follow the head's product: a bias, a scale or a soft cap.
_ELEMENTWISE = {*COPYING, "Add", "Clip", "Div", "Mul", "Sub", "Tanh"}


def for_decoding(model: Model, decoder: Decoder) -> Model:
    """A flat model with a float32 cache, and logits for the last position. This one is used up."""
    graph, main = model.graph, model.graph.model.graph
    pasts = {each.past for each in decoder.cache}
    wanted = {decoder.logits, *(each.present for each in decoder.cache)}
    outputs = [spec for spec, _ in model.outputs if spec.name in wanted]
    for value in [value for value in main.outputs if value.name not in wanted]:
        main.outputs.remove(value)
    with about(model.source):
        if switch := find_switch(graph):
            _inline(switch, main)
            graph = analyse_again(graph)
        for node in main:  # it would have the buffer be a ring, where ours holds every position
            node.attributes.pop("sliding_window_cache", None)
        graph = _keep_last_position(graph, dict(graph.outputs)[decoder.logits])
        _give_float32(main, pasts | {spec.name for spec in outputs if spec.dtype == np.float16})
        graph = widen(analyse_again(graph))
        digest, specs = infer(graph, all_writes(graph.nodes))
        if _drop_copies(main, pasts, specs):
            graph = analyse_again(graph)
            digest, specs = infer(graph, all_writes(graph.nodes))

    values = dict(graph.outputs)
    outputs = [replace(spec, dtype=specs[values[spec.name]].dtype) for spec in outputs]
    logits = None, None, decoder.vocabulary
    return replace(
        model,
        graph=graph,
        digest=digest,
        specs=specs,
        inputs=list(filter(None, map(spec_of, graph.inputs))),
        outputs=[
            (replace(spec, shape=logits) if spec.name == decoder.logits else spec, spec.name)
            for spec in outputs
        ],
    )


def _inline(switch: ir.Node, main: ir.Graph) -> None:
    """Put the nodes of the If's first branch in its place."""
    branch, flag = switch.attributes["then_branch"].as_graph(), reads(switch)[0]
    nodes, results, weights = list(branch), list(branch.outputs), [*branch.initializers.values()]
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    for weight in weights:
        while weight.name in main.initializers:
            weight.name = f"{weight.name}'"
        main.register_initializer(weight)
    main.insert_before(switch, nodes)
    for old, new in zip(switch.outputs, results, strict=True):
        _substitute(old, new)
    # The other branch's nodes would still count as readers of the inputs and the weights.
    for node in switch.attributes["else_branch"].as_graph().all_nodes():
        node.resize_inputs(0)
    main.remove(switch, safe=True)
    if not flag.uses():
        main.inputs.remove(flag)


def _keep_last_position(graph: Graph, logits: ir.Value) -> Graph:
    """Slice the input of the head, if all that follows it treats each position alone."""
    after, value = [], logits
    while (node := value.producer()) is not None and graph.opset >= 11:
        varying = [each for each in reads(node) if not graph.is_constant(each)]
        if len(varying) != 1 or len(value.consumers()) > (value is not logits):
            break
        after.append(value)
        if node.op_type in _PRODUCTS and node.inputs[0] is varying[0]:
            _slice_before(node, graph.model.graph)
            annotations = {v: spec for v, spec in graph.annotations.items() if v not in after}
            for each in after:
                each.shape = None
            return replace(graph, annotations=annotations)
        if node.op_type not in _ELEMENTWISE:
            break
        value = varying[0]
    return graph


def _slice_before(head: ir.Node, main: ir.Graph) -> None:
    hidden = reads(head)[0]
    bounds = {"start": -1, "end": np.iinfo(np.int64).max, "axis": -2}
    constants = [
        ir.node(
            "Constant",
            [],
            {"value": ir.tensor(np.array([bound], np.int64))},
            outputs=[ir.Value(name=f"{name_of(hidden)}@{role}")],
        )
        for role, bound in bounds.items()
    ]
    last = ir.Value(name=f"{name_of(hidden)}@last")
    taking = ir.node("Slice", [hidden, *all_writes(constants)], outputs=[last])
    main.insert_before(head, [*constants, taking])
    head.replace_input_with(0, last)


def _give_float32(main: ir.Graph, names: set[str]) -> None:
    """Put Casts inside these float16 inputs and outputs. Widening leaves them nothing to do."""
    for value in [each for each in main.inputs if each.name in names and each.dtype == _HALF]:
        inner = ir.Value(name=f"{name_of(value)}@inner")
        value.replace_all_uses_with(inner)
        value.dtype = _FLOAT
        main.insert_before(main[0], ir.node("Cast", [value], {"to": int(_HALF)}, outputs=[inner]))
    for i, value in enumerate(list(main.outputs)):
        if (name := name_of(value)) in names and (writer := value.producer()):
            value.name, outer = f"{name}@inner", ir.Value(name=name)
            main.insert_after(
                writer, ir.node("Cast", [value], {"to": int(_FLOAT)}, outputs=[outer])
            )
            main.outputs[i] = outer


def _drop_copies(main: ir.Graph, pasts: set[str], specs: Specs) -> bool:
    """Remove the nodes that only pass a past or an output on, and say whether there were any."""
    types = {value: spec.dtype for value, spec in specs.items()}
    types |= {v: spec.dtype for v in main.inputs if v.name in pasts and (spec := spec_of(v))}

    def is_copy(node: ir.Node) -> bool:
        ends = {types.get(value) for value in (*reads(node), *node.outputs)}
        return node.op_type in COPYING and len(ends) == 1 and None not in ends

    copies = list(filter(is_copy, main))
    for node in copies:
        source, result = reads(node)[0], node.outputs[0]
        if source.name in pasts and not result.is_graph_output():
            result.replace_all_uses_with(source)
            main.remove(node, safe=True)
    for node in reversed([node for node in copies if node.graph is main]):
        source, result = reads(node)[0], node.outputs[0]
        if result.is_graph_output() and source.producer() and not source.is_graph_output():
            _substitute(result, source)
            main.remove(node, safe=True)
    return not all(node.graph is main for node in copies)


def _substitute(old: ir.Value, new: ir.Value) -> None:
    """`new` takes over the readers and the name of `old`, and its place among the outputs."""
    new.name = old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)
