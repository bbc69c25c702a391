"""Infers a graph's shapes for inputs of given sizes, one node at a time.

Inference over a whole graph stops at the first Reshape to a computed shape. Here small tensors
that follow from shapes and weights are computed on the way, so it goes on.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from stageline.common.arrays import Array, Shape
from stageline.pipeline.core.ort import open_session
from stageline.pipeline.graph.extract import isolate
from stageline.pipeline.graph.graph import MEASURING, reads, writes
from stageline.pipeline.graph.ir import ir

_SMALL = 4096  # the most elements of a tensor whose values are kept
_SCALES = 8  # the most floats that can decide a shape, as those of a Resize do


class Known(NamedTuple):
    """What is known of a tensor without a request. None stands for unknown."""

    dtype: ir.DataType | None = None
    shape: tuple[int | None, ...] | None = None
    values: Array | None = None

    @classmethod
    def of(cls, tensor: ir.TensorProtocol) -> "Known":
        plain = tensor.size <= _SMALL and tensor.dtype != ir.DataType.STRING
        return cls(tensor.dtype, tuple(tensor.shape.numpy()), tensor.numpy() if plain else None)

    @property
    def sizes(self) -> Shape | None:
        """The shape, if all of it is known."""
        sizes = tuple(size for size in self.shape or () if size is not None)
        return sizes if sizes == self.shape else None


class Inference:
    """Shape inference by ONNX Runtime, which knows its own operators. Like nodes share a result."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._answers: dict[bytes, list[Known]] = {}

    def outputs(self, node: ir.Node, known: Mapping[ir.Value, Known]) -> list[Known]:
        """What is known of each of `writes(node)`."""
        inputs = [known[value] for value in reads(node)]
        if node.op_type == "Constant" and (tensor := node.attributes.get_tensor("value")):
            return [Known.of(tensor)]
        if node.op_type in MEASURING and (sizes := inputs[0].sizes) is not None:
            sizes = sizes[node.attributes.get_int("start") : node.attributes.get_int("end")]
            measured = math.prod(sizes) if node.op_type == "Size" else sizes
            return [Known.of(ir.Tensor(np.array(measured, np.int64)))]
        if all(each.dtype for each in inputs):
            settled = all(each.values is not None for each in inputs)
            question = self._question(node, inputs, settled)
            # A node may not fit these sizes, and ONNX Runtime's errors share no narrower base.
            with suppress(Exception):
                if question not in self._answers:
                    self._answers[question] = _answer(question, settled)
                return self._answers[question]
        return [Known()] * len(writes(node))

    def _question(self, node: ir.Node, inputs: Sequence[Known], settled: bool) -> bytes:
        model = isolate(self._model, node)
        graph = model.graph
        for value, known in zip(list(graph.inputs), inputs, strict=True):
            assert known.dtype
            value.dtype = known.dtype
            value.shape = None if known.shape is None else ir.Shape(known.shape)
            values = known.values
            if values is not None and (settled or values.size <= _SCALES or values.dtype == int):
                graph.inputs.remove(value)
                value.const_value = ir.Tensor(values, name=value.name)
                graph.register_initializer(value)
        # A scalar and a tensor of unknown rank are reported alike, but their Shapes are not.
        for value in list(graph.outputs):
            graph.append(ir.node("Shape", [value], outputs=[ir.Value(name=f"{value.name}.shape")]))
            graph.outputs.extend(graph[-1].outputs)
        return ir.to_proto(model).SerializeToString()


def _answer(question: bytes, settled: bool) -> list[Known]:
    session = open_session(question, optimize=False)
    found = session.get_outputs()
    outputs, shapes = found[: len(found) // 2], found[len(found) // 2 :]
    answer = []
    for output, shape in zip(outputs, shapes, strict=True):
        dtype = ir.DataType[output.type.removeprefix("tensor(").removesuffix(")").upper()]
        sizes = tuple(size if isinstance(size, int) else None for size in output.shape)
        answer.append(Known(dtype, sizes if sizes or shape.shape == [0] else None))
    if settled and all(math.prod(each.sizes or ()) <= _SMALL for each in answer):
        with suppress(Exception):  # NumPy lacks some of the types
            arrays = session.run([output.name for output in outputs], {})
            return [Known.of(ir.Tensor(array)) for array in arrays]
    return answer
