"""Follows the axis that grows with the batch through one model, node by node."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from stageline.common.arrays import CODES
from stageline.pipeline.core.plan import UserOperator
from stageline.pipeline.graph.coupling.axes import ELEMENTWISE, FILLS, RESHAPES, SIZE_INPUT, mixes
from stageline.pipeline.graph.coupling.finding import Finding, Rows, worst
from stageline.pipeline.graph.coupling.shapes import Inference, Known
from stageline.pipeline.graph.coupling.tensor import BatchTensor
from stageline.pipeline.graph.functions import inline_functions
from stageline.pipeline.graph.graph import (
    MEASURING,
    bodies,
    find_operator,
    label,
    name_of,
    reads,
    writes,
)
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.reader import read_model


class Walk:
    """One model, for batches of two sizes. Shapes that differ between them show the rows."""

    def __init__(
        self, path: Path, counts: tuple[int, int], ops: Collection[UserOperator] = ()
    ) -> None:
        self._model = model = read_model(path)
        inline_functions(model, ops)
        model.graph.sort()
        for graph in model.graph.subgraphs():  # a stale annotation would hide an axis that grows
            for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
                value.shape = None
        self._counts, self._ops = counts, ops
        self._inference = Inference(model)
        self._tensors: dict[ir.Value, BatchTensor] = {}

    def outputs(self, inputs: Mapping[str, BatchTensor]) -> dict[str, BatchTensor]:
        graph = self._model.graph
        self._tensors = {value: inputs.get(name_of(value), BatchTensor()) for value in graph.inputs}
        return dict(zip(map(name_of, graph.outputs), self._follow(graph), strict=True))

    def _follow(self, graph: ir.Graph) -> list[BatchTensor]:
        for value in graph.initializers.values():
            known = Known.of(value.const_value) if value.const_value else Known()
            self._tensors[value] = BatchTensor(known, known)
        for node in graph:
            outputs = self._branch(node) if node.op_type == "If" else self._compute(node)
            self._tensors.update(zip(writes(node), outputs, strict=False))
        return [self._tensors[value] for value in graph.outputs]

    def _branch(self, node: ir.Node) -> list[BatchTensor]:
        """Both branches count, since other requests may take the other one. Not so on a weight."""
        condition = self._tensors[given := reads(node)[0]]
        if (constant := ir.convenience.get_const_tensor(given)) is not None:
            taken = "then_branch" if constant.numpy().all() else "else_branch"
            return self._follow(node.attributes[taken].as_graph())
        findings = [condition.finding]
        if condition.counts_rows:
            findings.append(_doubt(node, "branches on the number of rows"))
        then, otherwise = (
            self._follow(node.attributes[name].as_graph())
            for name in ("then_branch", "else_branch")
        )
        outputs = []
        for pair in zip(then, otherwise, strict=True):
            layouts = {(each.small.shape, each.large.shape, each.run) for each in pair}
            if condition.is_computed and not condition.counts_rows:
                output = pair[0 if np.all(condition.small.values) else 1]
            elif len(layouts) == 1:
                small, large = (k._replace(values=None) for k in (pair[0].small, pair[0].large))
                output = BatchTensor(small, large, run=pair[0].run)
            else:
                output = BatchTensor(Known(pair[0].small.dtype), Known(pair[0].large.dtype))
            found = [*findings, *(each.finding for each in pair)]
            if not output.is_computed and any(each.counts_rows for each in pair):
                found.append(_doubt(node, "reads the number of rows"))
            from_request = any(each.from_request for each in (condition, *pair))
            outputs.append(output._replace(from_request=from_request, finding=worst(found)))
        return outputs

    def _compute(self, node: ir.Node) -> list[BatchTensor]:
        read = {value: self._tensors[value] for value in reads(node)}
        small = self._infer(node, {value: tensor.small for value, tensor in read.items()})
        large = self._infer(node, {value: tensor.large for value, tensor in read.items()})
        outputs = list(map(BatchTensor, small, large))
        if node.op_type in MEASURING:
            unknown = _doubt(node, "reads a shape that only a run can tell")
            return outputs if outputs[0].is_computed else [outputs[0]._replace(finding=unknown)]
        # Of its second input, CastLike reads only the type.
        sources = [*read.values()][: 1 if node.op_type == "CastLike" else None]
        from_request = any(source.from_request for source in sources)
        judged = []
        for output in outputs:
            output = output._replace(from_request=from_request)
            run = self._run(node, sources, output)
            own = self._coupling(node, sources, output) or self._uncertainty(
                node, sources, output, run
            )
            finding = worst([*(source.finding for source in sources), own])
            judged.append(output._replace(run=run or 1, finding=finding))
        return judged

    def _infer(self, node: ir.Node, known: Mapping[ir.Value, Known]) -> list[Known]:
        if not (operator := find_operator(node, self._ops)):
            return self._inference.outputs(node, known)
        first = next(iter(known.values()))
        dtype = ir.DataType(CODES[operator.returns]) if operator.returns else first.dtype
        shapes = [each.sizes for each in known.values() if each.sizes is not None]
        if len(shapes) == len(known):
            with suppress(ValueError):
                return [Known(dtype, np.broadcast_shapes(*shapes))]
        return [Known(dtype)]

    def _coupling(
        self, node: ir.Node, sources: Sequence[BatchTensor], output: BatchTensor
    ) -> Finding | None:
        def coupled(how: str) -> Finding:
            return Finding(Rows.COUPLED, f"the {label(node)} {how}")

        if not output.from_request or 0 in (output.small.shape or ()):
            return None
        has_rows = any(s.from_request and (s.growing or not s.is_sized) for s in sources)
        if has_rows and output.is_sized and not output.growing:
            return coupled("makes one result out of all rows")
        if len(output.growing) > 1:
            return coupled("pairs each row with the others")
        if any(self._mixes(node, only_requests=True)):
            return coupled("works along the batch's axis")
        is_float = output.small.dtype and output.small.dtype.is_floating_point()
        if node.op_type in ELEMENTWISE and is_float and any(s.counts_rows for s in sources):
            return coupled("computes with the number of rows")
        return None

    def _uncertainty(
        self, node: ir.Node, sources: Sequence[BatchTensor], output: BatchTensor, run: int | None
    ) -> Finding:
        if not any(each.from_request or each.growing or each.counts_rows for each in sources):
            return Finding()  # it is the same for every batch
        if output.is_computed and not output.growing:
            return Finding()  # arithmetic on shapes is judged where it meets the rows
        if not output.is_sized:
            return _doubt(node, "gives a shape that only a run can tell")
        if [*bodies(node)]:
            return _doubt(node, "may carry values from one row to the next")
        counting = {i for i, each in enumerate(self._inputs(node)) if each.counts_rows}
        if counting - {SIZE_INPUT.get(node.op_type)}:
            return _doubt(node, "reads the number of rows")
        if run is None or any(mixed is not False for mixed in self._mixes(node)):
            return _doubt(node, "may move values from one row to another")
        return Finding()

    def _inputs(self, node: ir.Node) -> list[BatchTensor]:
        return [BatchTensor() if value is None else self._tensors[value] for value in node.inputs]

    def _mixes(self, node: ir.Node, only_requests: bool = False) -> list[bool | None]:
        if find_operator(node, self._ops):  # these are elementwise by definition
            return []
        inputs, opset = self._inputs(node), self._model.opset_imports.get("", 0)
        return [
            mixes(node, [each.small for each in inputs], position, axis, opset)
            for position, tensor in enumerate(inputs)
            if tensor.from_request or not only_requests
            for axis in tensor.growing
        ]

    def _run(
        self, node: ir.Node, sources: Sequence[BatchTensor], output: BatchTensor
    ) -> int | None:
        """The output's `run`, if its elements can be given to rows at all."""
        carriers = [source for source in sources if source.growing]
        if not all(each.is_sized and len(each.growing) == 1 for each in [*carriers, output]):
            return None
        lengths, behind = _extent(output)
        if not carriers:
            run = lengths[0] // self._counts[0] if node.op_type in FILLS else 0
        elif node.op_type in RESHAPES:
            run, rest = divmod(carriers[0].run * _extent(carriers[0])[1], behind)
            run = 0 if rest else run
        else:
            alike = {(_extent(each)[0], each.run) for each in carriers}
            run = carriers[0].run if alike == {(lengths, carriers[0].run)} else 0
        if not run:
            return None
        repeats = {divmod(size, run * n) for size, n in zip(lengths, self._counts, strict=True)}
        return run if len(repeats) == 1 and not repeats.pop()[1] else None


def _extent(tensor: BatchTensor) -> tuple[tuple[int, int], int]:
    """The two lengths of its axis that grows, and the stride of that axis."""
    (axis,), small, large = tensor.growing, tensor.small.sizes, tensor.large.sizes
    assert small and large
    return (small[axis], large[axis]), math.prod(filter(None, small[axis + 1 :]))


def _doubt(node: ir.Node, why: str) -> Finding:
    return Finding(Rows.IN_DOUBT, f"the {label(node)} {why}")
