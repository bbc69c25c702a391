"""What a part of a model says of its tensors' shapes.

ONNX Runtime believes what it is told: it folds shapes into constants, and refuses an input of
another size. But an exporter's annotations go stale, and inference can be wrong. So a part is told
as little as it takes to load, and to be optimized as the whole model would be.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import TensorSpec
from stageline.pipeline.graph.graph import Graph, all_writes, spec_of
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.types import Specs, infer_part, is_vector


def declarations(graph: Graph, nodes: Sequence[ir.Node], specs: Specs) -> list[TensorSpec]:
    """The annotations for a model of `nodes`. `specs` are as inferred for the whole graph.

    A tensor that crosses the cut is declared with its rank. If that is not enough, the lengths of
    vectors are added, and then every size.
    """
    crossing = [value for value in graph.inputs_of(nodes) if value.producer()]
    inner = [value for value in all_writes(nodes) if value in specs]
    named = dict(_named(graph, inner, specs))
    whole = {value: specs[value] for value in [*crossing, *inner]}
    ranks = {value: _without_sizes(specs[value]) for value in crossing}
    vectors = {value: spec for value, spec in whole.items() if is_vector(spec)}
    for told in ranks, ranks | vectors:
        if not crossing or _is_enough(graph, nodes, told, {v: specs[v] for v in inner}):
            return [*(told | named).values()]
    return [*(whole | named).values()]


def _without_sizes(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=spec.shape and (None,) * len(spec.shape))


def _is_enough(graph: Graph, nodes: Sequence[ir.Node], told: Specs, whole: Specs) -> bool:
    """Inference takes an unknown size for 0 in places, such as the length of Resize's `sizes`."""
    try:
        _, found = infer_part(graph, nodes, [*whole], told.values())
    except ConfigError:
        return False
    return all(found[value].fits(spec.shape) for value, spec in whole.items())


def _named(
    graph: Graph, values: Sequence[ir.Value], specs: Specs
) -> Iterator[tuple[ir.Value, TensorSpec]]:
    """Specs with the exporter's names for unknown sizes, as some fusions need equal sizes.

    A name's first use claims nothing, and inference carries it on from there. A later use is
    believed only where inference is blind: after a Reshape or Expand by arithmetic on shapes.
    """
    seen = {size for spec in map(spec_of, graph.inputs) if spec for size in spec.shape or ()}
    for value in values:
        spec, told = specs[value], graph.annotations.get(value)
        if not (told and told.shape and spec.shape and len(told.shape) == len(spec.shape)):
            continue
        blind = _is_shaped_by_arithmetic(graph, value)
        shape = list(spec.shape)
        for axis, name in enumerate(told.shape):
            if isinstance(name, str) and shape[axis] is None and (blind or name not in seen):
                shape[axis] = name
            seen.add(name)
        if tuple(shape) != spec.shape:
            yield value, replace(spec, shape=tuple(shape))


def _is_shaped_by_arithmetic(graph: Graph, value: ir.Value) -> bool:
    node = value.producer()
    assert node
    return node.op_type in ("Expand", "Reshape") and node.inputs[-1] in graph.shapes
