"""Names the tensors within a part, makes outputs of them, or replaces them. This imports ONNX."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from stageline.pipeline.core.plan import Part
from stageline.pipeline.graph.functions import inline_functions
from stageline.pipeline.graph.graph import name_of, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.graph.reader import read_model
from stageline.pipeline.graph.split import save
from stageline.pipeline.probe.tasks import Arrays


def tensor_names(part: Part) -> list[str]:
    if part.function:
        return part.outputs
    return [spec.name for spec in load_model(part.path, ops=part.ops).specs.values()]


def rewritten(part: Part, inner: Collection[str], given: Arrays, folder: Path) -> Part:
    """A copy of the part that has `inner` as further outputs, and `given` as constants."""
    wanted = set(inner) - set(part.outputs)
    if part.function or not (wanted or given):
        return part
    model = read_model(Path(part.path))
    if part.ops:
        inline_functions(model, part.ops)
    for node in list(model.graph):
        if (old := writes(node)) and all(value.name in given for value in old):
            new = [ir.node("Constant", [], {"value": ir.tensor(given[name_of(v)])}) for v in old]
            values = [constant.outputs[0] for constant in new]
            ir.convenience.replace_nodes_and_values(model.graph, node, [node], new, old, values)
    more = [value for node in model.graph for value in writes(node) if value.name in wanted]
    model.graph.outputs.extend(more)
    save(model, folder / "rewritten.onnx")
    outputs = [*part.outputs, *map(name_of, more)]
    return replace(part, path=str(folder / "rewritten.onnx"), outputs=outputs)
