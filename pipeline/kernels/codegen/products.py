"""The ways to compute a product: our tiles and panels, and the vendor's library."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

from stageline.pipeline.kernels.codegen import panels
from stageline.pipeline.kernels.codegen.maps import elements
from stageline.pipeline.kernels.codegen.tiles import GPU_TILES, SERIAL_TILES, Tile, tiled
from stageline.pipeline.kernels.fusion import Group
from stageline.pipeline.kernels.program import LibraryCall, Target, TuningTask, Work
from stageline.pipeline.kernels.steps import PackedProduct, Producer, Product
from stageline.pipeline.kernels.tensor import Buffer


def multiply(group: Group, target: Target) -> list[Work]:
    product = group.head
    assert isinstance(product, Product)
    outers, inners, rows, columns = product.out.shape
    depth = product.b.shape[2]
    usual, *others = SERIAL_TILES if target.serial else GPU_TILES
    tiles = [usual, *(tile for tile in others if tile.rows < 2 * rows)]
    candidates: dict[str, Callable[[], list[Work]]] = {
        str(tile): partial(_own, group, tile) for tile in tiles
    }
    is_plain = outers * inners == 1 and not product.window and product.out.is_dense
    if is_plain and rows <= panels.MOST_ROWS and not target.serial:
        candidates |= _in_panels(group)
    if product.library in target.libraries:
        candidates["library"] = partial(_library, group, product, target)
    sizes = (size.bit_length() for size in (outers * inners, rows, columns, depth))
    key = product.library, str(product.a.dtype), product.b.is_constant, _layout(product), *sizes
    return target.choose(TuningTask(key, group.size * depth, group.reads, group.stored, candidates))


def multiply_packed(group: Group, target: Target) -> list[Work]:
    product = group.head
    assert isinstance(product, PackedProduct)
    if target.serial:
        return [panels.serial(group)]
    b = product.b
    key = "packed", b.bits, b.block, *(each.bit_length() for each in (*product.out.shape, b.depth))
    task = TuningTask(key, group.size * b.depth, group.reads, group.stored, _in_panels(group))
    return target.choose(task)


def _in_panels(group: Group) -> dict[str, Callable[[], list[Work]]]:
    def sliced(count: int) -> list[Work]:
        return [panels.parallel(group, count)]

    return {f"{count} slices": partial(sliced, count) for count in panels.SLICES}


def _layout(product: Product) -> Hashable:
    """Besides its sizes, what decides whether a library takes it, and which way is fastest."""
    factors = tuple(
        (x.strides[-2] == 1, x.strides[-1] == 1, x.offset * x.dtype.itemsize % 16 == 0)
        for x in product.operands
    )
    if not (window := product.window):
        return factors
    slides = tuple((slide.window, slide.stride, slide.dilation) for slide in window.slides)
    return factors, slides, window.transposed, product.out.shape[1] > 1


def _own(group: Group, tile: Tile) -> list[Work]:
    return [tiled(group, tile)]


def _library(group: Group, product: Product, target: Target) -> list[Work]:
    """The library computes the bare product, and one more kernel does the maps."""
    if not group.maps and product.out.dtype == product.a.dtype:
        return [LibraryCall((product.node,), product)]
    bare = replace(product.out, buffer=Buffer(product.a.dtype, group.size))
    head = Producer(product.node, product.out, group.size, "", "bare(first + at)", {"bare": bare})
    call = LibraryCall((product.node,), replace(product, out=bare))
    return [call, elements(replace(group, head=head), target)]
