"""A program: the launches that compute a graph for one set of input shapes."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stageline.pipeline.kernels.steps import Operand, Product
from stageline.pipeline.kernels.tensor import Buffer, Tensor


class Kernel(NamedTuple):
    """A kernel's source."""

    name: str  # a digest of the rest
    text: str
    functions: tuple[str, ...]  # the text of those that it calls


@dataclass(frozen=True)
class Launch:
    """A kernel's launch: `groups` work-groups of `threads` threads each, in one dimension."""

    nodes: tuple[str, ...]
    kernel: Kernel
    groups: int
    threads: int
    arguments: tuple[Operand, ...]

    @property
    def variant(self) -> "Variant":
        return self.nodes, self.kernel.name


@dataclass(frozen=True)
class LibraryCall:
    """A product that the vendor's library computes. All three tensors have one type."""

    nodes: tuple[str, ...]
    product: Product

    @property
    def arguments(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.product.a, self.product.b, self.product.out

    @property
    def variant(self) -> "Variant":
        return self.nodes, "library"


Work = Launch | LibraryCall
# The nodes, and what computes them. It stays the same if they are lowered again.
Variant = tuple[tuple[str, ...], str]


@dataclass(frozen=True)
class TuningTask:
    """Work with several candidate implementations. The first suits every device."""

    key: Hashable  # tasks with the same key are taken to have the same winner
    operations: int
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    candidates: Mapping[str, Callable[[], list[Work]]]


def first_candidate(task: TuningTask) -> list[Work]:
    return next(iter(task.candidates.values()))()


@dataclass(frozen=True)
class Target:
    """The properties of a device that its code depends on."""

    # A CPU: work-groups have one thread, which takes many neighbours at once in its vector unit.
    serial: bool = False
    half: bool = False  # the factors of products are stored as float16
    libraries: Collection[str] = ()  # the kinds that it has: "matrices", "convolutions"
    choose: Callable[[TuningTask], list[Work]] = first_candidate


@dataclass(frozen=True)
class Program:
    """Launches in running order, and the places of their buffers."""

    launches: Sequence[Work]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    # Kernels cannot raise. If there are faults, a last output is set to n for faults[n - 1].
    faults: Sequence[str]
    offsets: dict[Buffer, int]  # they count bytes into the arena
    arena_size: int
