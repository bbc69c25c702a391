"""Adds the checks of `hazards.py` to a model, as nodes that fail when one of them does not hold."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper

from stageline.pipeline.graph.guards.hazards import RULES
from stageline.pipeline.graph.symbolic import Shapes, bodies, graphs_in, infer_shapes, shapes_in

_Graph = onnx.GraphProto | onnx.FunctionProto


def add_guards(data: bytes) -> bytes | None:
    """The model with its checks, or None if its shapes prove that it needs none.

    Its nodes have to run in the order in which they are listed. Then a check comes before anything
    that reads the unwritten values, and might put them into the message of its own error.
    """
    inferred = infer_shapes(onnx.load_model_from_string(data), {}).graph
    if not _guarded(data, inferred):
        return None
    # A join may pass over an empty tensor of any shape, from which inference has taken its sizes.
    for value in (v for graph in graphs_in(inferred) for v in (*graph.value_info, *graph.output)):
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return _guarded(data, inferred)


def _guarded(data: bytes, inferred: onnx.GraphProto) -> bytes | None:
    model, serials = onnx.load_model_from_string(data), count()
    _guard(model.graph, inferred, {}, serials)
    for function in model.functions:
        _guard(function, function, {}, serials)
    return model.SerializeToString() if next(serials) else None


def _guard(graph: _Graph, inferred: _Graph, outer: Shapes, serials: Iterator[int]) -> None:
    shapes = {**outer, **shapes_in(inferred)} if isinstance(inferred, onnx.GraphProto) else outer
    nodes = []
    for node, annotated in zip(graph.node, inferred.node, strict=True):
        for body, annotated_body in zip(bodies(node), bodies(annotated), strict=True):
            _guard(body, annotated_body, shapes, serials)
        guard = Guard(node, shapes, serials)
        if node.op_type in RULES and node.domain in ("", "ai.onnx", "com.microsoft"):
            RULES[node.op_type](node, guard)
        nodes += guard.in_order()
    if len(nodes) > len(graph.node):
        graph.ClearField("node")
        graph.node.extend(nodes)


@dataclass
class Guard:
    """The nodes that check one node. Tensors go by name."""

    _node: onnx.NodeProto
    shapes: Shapes  # they are certain, and sizes that have the same name are equal
    _serials: Iterator[int]
    _added: list[onnx.NodeProto] = field(default_factory=list)

    def in_order(self) -> list[onnx.NodeProto]:
        """A check goes first if it can, since some kernels crash on what it refuses."""
        reads = {name for node in self._added for name in node.input}
        goes_first = reads.isdisjoint(self._node.output)
        return [*self._added, self._node] if goes_first else [self._node, *self._added]

    def add(self, op_type: str, *inputs: str | int | list[int], **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = self._name()
        self._added.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def size(self, tensor: str) -> str:
        """ONNX Runtime's Size takes no float16, and would get a converted copy of the tensor."""
        return self.add("ReduceProd", self.add("Shape", tensor), keepdims=0)

    def total_size(self, sequence: str) -> str:
        index, going, before = self._name(), self._name(), self._name()
        step = Guard(self._node, {}, self._serials)
        after = step.add("Add", before, step.size(step.add("SequenceAt", sequence, index)))
        still_going = step.add("Identity", going)
        inputs = [_scalar(index), _scalar(going, onnx.TensorProto.BOOL), _scalar(before)]
        outputs = [_scalar(still_going, onnx.TensorProto.BOOL), _scalar(after)]
        body = helper.make_graph(step._added, "sizes", inputs, outputs)
        return self.add("Loop", self.add("SequenceLength", sequence), "", 0, body=body)

    def require_zero(self, count: str, problem: str) -> None:
        """End the run unless the count, which is never negative, is zero.

        Any other is an index out of range, and ONNX Runtime's error quotes the node's name.
        """
        output, node = self.add("Gather", [0], count), self._node
        where = f"node {node.name!r}" if node.name else f"that makes {node.output[0]!r}"
        self._added[-1].name = f"{output}<<the {node.op_type} {where} {problem}>>"

    def _constant(self, value: int | list[int]) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.array(value, np.int64)))

    def _name(self) -> str:
        return f"@guard{next(self._serials)}"


def _scalar(name: str, code: int = onnx.TensorProto.INT64) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, code, [])
