"""Collects the launches of a program, as operators ask for them."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from stageline.pipeline.kernels.program import Launch, Tensor
from stageline.pipeline.kernels.source import kernel_source
from stageline.proto.arrays import DType, Shape

Argument = Tensor | int | float

MAX_ELEMENTS = 2**31 - 1024  # kernels index with int, and round their counts up
_THREADS = 128


class Builder:
    def __init__(self) -> None:
        self.node = ""  # the name of the one being lowered
        self.launches: list[Launch] = []
        self.fault = Tensor.empty(np.dtype("int32"), ())
        self.faults: list[str] = []

    def launch(self, body: str, groups: int, threads: int, /, **arguments: Argument) -> None:
        """Run `body`, in which each argument is a variable of the same name.

        The kernel's signature is made from the arguments, so the two cannot disagree.
        """
        if not groups:
            return
        tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
        for tensor in tensors.values():
            if max(tensor.size, tensor.buffer.size // tensor.dtype.itemsize) > MAX_ELEMENTS:
                raise ValueError(f"a tensor has over {MAX_ELEMENTS:,} elements; send less at once")
        scalars: dict[str, np.generic] = {
            name: np.float32(each) if isinstance(each, float) else np.int32(each)
            for name, each in arguments.items()
            if not isinstance(each, Tensor)
        }
        source = kernel_source(
            body,
            threads,
            tuple((name, each.dtype) for name, each in tensors.items()),
            tuple((name, each.dtype) for name, each in scalars.items()),
        )
        values: tuple[Tensor | np.generic, ...] = (*tensors.values(), *scalars.values())
        self.launches.append(Launch(self.node, source, groups, threads, values))

    def for_each(self, body: str, count: int, /, **arguments: Argument) -> None:
        """Run `body` once for every `i` below `count`."""
        body = f"const int i = GROUP * THREADS + THREAD;\nif (i >= count) return;\n{body}"
        self.launch(body, -(-count // _THREADS), _THREADS, count=count, **arguments)

    def map(self, formula: str, into: Tensor | DType, /, **operands: Tensor | float) -> Tensor:
        """Compute `formula` for each element, with broadcasting.

        `into` is a view to write, or the type of a new tensor. In the formula, `{x}` is the element
        of the tensor passed as `x`, and a number goes by its plain name.
        """
        tensors = {name: each for name, each in operands.items() if isinstance(each, Tensor)}
        if not isinstance(into, Tensor):
            into = Tensor.empty(into, np.broadcast_shapes(*(t.shape for t in tensors.values())))
        views = {"out": into} | {name: each.broadcast(into.shape) for name, each in tensors.items()}
        sizes, strides = _merge_axes(into.shape, [view.strides for view in views.values()])

        arguments: dict[str, Argument] = {**operands, **views}
        arguments |= {f"size{axis}": size for axis, size in enumerate(sizes) if axis}
        for name, steps in zip(views, strides, strict=True):
            arguments |= {f"{name}_step{axis}": step for axis, step in enumerate(steps)}
        self.for_each(_map_body(formula, tuple(views), len(sizes)), into.size, **arguments)
        return into

    def dense(self, tensor: Tensor) -> Tensor:
        """The same values in row-major order with no gaps: a copy, unless they lie so already."""
        return tensor if tensor.is_dense else self.map("{x}", tensor.dtype, x=tensor)

    def fault_code(self, message: str) -> int:
        """What a kernel writes to `fault` to fail the request with `message`."""
        self.faults.append(message)
        return len(self.faults)


def _merge_axes(
    shape: Shape, strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[tuple[int, ...]]]:
    """The same walk over fewer axes, since each one costs every thread a division."""
    sizes: list[int] = []
    axes: list[Sequence[int]] = []  # for each axis, every operand's stride
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if axes and all(outer == step * size for outer, step in zip(axes[-1], steps, strict=True)):
            sizes[-1] *= size
            axes[-1] = steps
        else:
            sizes.append(size)
            axes.append(steps)
    return sizes or [1], list(zip(*axes or [[0] * len(strides)], strict=True))


@cache
def _map_body(formula: str, names: tuple[str, ...], rank: int) -> str:
    lines = ["int at0 = i;"]
    for axis in range(rank - 1, 0, -1):
        lines.append(f"const int at{axis} = at0 % size{axis}; at0 /= size{axis};")
    elements = {
        name: f"{name}[{' + '.join(f'at{axis} * {name}_step{axis}' for axis in range(rank))}]"
        for name in names
    }
    return "\n".join([*lines, f"{elements['out']} = {formula.format_map(elements)};"])
