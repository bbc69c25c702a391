"""Picks the kernel for each group."""

from collections.abc import Callable, Sequence

from stageline.pipeline.kernels.codegen import attention, maps
from stageline.pipeline.kernels.codegen.products import multiply, multiply_packed
from stageline.pipeline.kernels.codegen.source import THREADS, launch
from stageline.pipeline.kernels.fusion import Group
from stageline.pipeline.kernels.program import Target, TuningTask, Work
from stageline.pipeline.kernels.steps import PackedProduct, Product, Routine
from stageline.pipeline.kernels.tensor import Tensor


def emit(groups: Sequence[Group], outputs: Sequence[Tensor], target: Target) -> list[Work]:
    attentions = {group: each for each in attention.find(groups, outputs) for group in each}
    launches: list[Work] = []
    for group in groups:
        if group not in attentions:
            launches += _alone(group, target)
        elif group is attentions[group].mixing:
            launches += _attend(attentions[group], target)
    return launches


def _alone(group: Group, target: Target) -> list[Work]:
    if isinstance(head := group.head, Product):
        return multiply(group, target)
    if isinstance(head, PackedProduct):
        return multiply_packed(group, target)
    if isinstance(head, Routine):
        threads = 1 if target.serial else THREADS
        return [launch([head.node], head.body, head.groups, threads, head.arguments)]
    return [maps.rows(group, target) if group.length else maps.elements(group, target)]


def _attend(found: attention.Attention, target: Target) -> list[Work]:
    """The tuner chooses, since larger tiles or tensor cores may outrun the fused kernel."""
    first, _ = found.products
    outers, inners, queries, depth = first.a.shape
    sizes = (size.bit_length() for size in (outers * inners, queries, first.b.shape[3], depth))
    candidates: dict[str, Callable[[], list[Work]]] = {
        "fused": lambda: [attention.fused(found, target)],
        "apart": lambda: [work for group in found for work in _alone(group, target)],
    }
    key, operations = ("attention", str(first.a.dtype), *sizes), 2 * first.out.size * depth
    return target.choose(TuningTask(key, operations, found.reads, found.mixing.stored, candidates))
