"""A program: the launches that compute a graph for one set of input shapes."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stageline.pipeline.kernels.steps import Operand, Product
from stageline.pipeline.kernels.tensor import Buffer, Tensor


class Kernel(NamedTuple):
    name: str  # a digest of the rest
    text: str
    functions: tuple[str, ...]  # the text of those that it calls


@dataclass(frozen=True)
class Launch:
    """`groups` work-groups of `threads` threads each, both in one dimension."""

    nodes: tuple[str, ...]
    kernel: Kernel
    groups: int
    threads: int
    arguments: tuple[Operand, ...]

    @property
    def way(self) -> "Way":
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
    def way(self) -> "Way":
        return self.nodes, "library"


Work = Launch | LibraryCall
Way = tuple[tuple[str, ...], str]  # which nodes, and by what: the same if they are lowered again


@dataclass(frozen=True)
class Contest:
    """Ways to do the same work. The first suits every device."""

    key: Hashable  # contests with the same key are taken to have the same winner
    operations: int
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    entrants: Mapping[str, Callable[[], list[Work]]]


def first_entrant(contest: Contest) -> list[Work]:
    return next(iter(contest.entrants.values()))()


@dataclass(frozen=True)
class Target:
    """What code is made for."""

    # A CPU: work-groups have one thread, which takes many neighbours at once in its vector unit.
    serial: bool = False
    half: bool = False  # the factors of products are stored as float16
    libraries: Collection[str] = ()  # it has one for "matrices", for "convolutions"
    choose: Callable[[Contest], list[Work]] = first_entrant


@dataclass(frozen=True)
class Program:
    launches: Sequence[Work]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    # Kernels cannot raise. If there are faults, a last output is set to n for faults[n - 1].
    faults: Sequence[str]
    offsets: dict[Buffer, int]  # in the arena
    arena_size: int
