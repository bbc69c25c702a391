"""Where requests wait to be joined into batches. It only decides, and copies nothing.

One stands before a pipeline with `batching`, and one in each worker of a stage that has its own.
"""

import math
import time
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from stageline.common.arrays import Array
from stageline.pipeline.core.batching import Batching, Extent

_MOST_PADDED = 2  # a batch's size over that of what its requests have brought


class Joinable(Protocol):
    """What a batcher needs of a request."""

    inputs: Sequence[Array]
    arrived: float
    pieces: int  # that it is cut into
    outputs: dict[int, Sequence[Array]]  # of those that are done

    @property
    def answer(self) -> object: ...  # None while it wants to run


Request = TypeVar("Request", bound=Joinable)


@dataclass(eq=False, slots=True)
class Piece(Generic[Request]):
    """Some rows of a request."""

    request: Request
    inputs: Sequence[Array]
    index: int = 0
    extent: Extent = Extent(1)  # noqa: RUF009
    kind: Hashable = None  # of those that it can join
    queued: float = 0.0  # when it came to the batcher
    killed: dict[int, float] = field(default_factory=dict)  # by stage: when a worker died on it


@dataclass(eq=False, slots=True)
class Batch(Generic[Request]):
    """Pieces that run together, in the order of their rows."""

    pieces: list[Piece[Request]]
    rules: Batching | None = None  # None: a whole request, as it is
    extent: Extent = Extent(1)  # noqa: RUF009

    @property
    def requests(self) -> list[Request]:
        """Those that still want an answer."""
        return [piece.request for piece in self.pieces if piece.request.answer is None]

    @property
    def is_plain(self) -> bool:
        """Whether it is one piece with nothing added, so that a failure is that request's own."""
        return self.pieces[0].extent == self.extent

    def join(self) -> Sequence[Array]:
        if self.is_plain or not self.rules:
            return self.pieces[0].inputs
        return self.rules.join([piece.inputs for piece in self.pieces], self.extent)

    def deal(self, outputs: Sequence[Array], numbers: Sequence[int]) -> list[Sequence[Array]]:
        """Each piece's views of the outputs that have these numbers. Raises ValueError."""
        if not self.rules or (self.is_plain and self.pieces[0].request.pieces == 1):
            return [outputs]
        parts, rules = [piece.extent for piece in self.pieces], self.rules
        if self.is_plain:  # as nothing is cut back, its lengths need not fit the rules
            rules = replace(rules, growths=())
        numbered = zip(numbers, outputs, strict=True)
        return list(zip(*(rules.deal(*each, parts, self.extent) for each in numbered), strict=True))

    def rejoin(self, request: Request, numbers: Sequence[int]) -> list[Array]:
        """The outputs of a request whose last piece this had. Raises ValueError."""
        assert self.rules
        by_output = zip(*(request.outputs.pop(i) for i in range(request.pieces)), strict=True)
        return list(map(self.rules.rejoin, numbers, by_output))


@dataclass(eq=False)
class _Group(Generic[Request]):
    """Pieces that can be joined, oldest first."""

    pieces: deque[Piece[Request]] = field(default_factory=deque)
    rows: int = 0


class Batcher(Generic[Request]):
    """Waiting pieces, by their kind.

    A request with more rows than a batch has only one piece here at a time. The next joins at the
    back when that goes, so a large request takes turns with the others.
    """

    def __init__(self, rules: Batching, depth: float) -> None:
        """It has room for `depth` batches."""
        self.rules, self._limit = rules, depth * rules.max_size
        self._groups: dict[Hashable, _Group[Request]] = {}
        self._alone: deque[Piece[Request]] = deque()
        self.rows = 0

    @property
    def has_room(self) -> bool:
        return self.rows < self._limit

    @property
    def pieces(self) -> list[Piece[Request]]:
        return [*self._alone, *(each for group in self._groups.values() for each in group.pieces)]

    @property
    def deadline(self) -> float:
        """When the oldest request has waited long enough for company."""
        firsts = (group.pieces[0].request.arrived for group in self._groups.values())
        return min(firsts, default=math.inf) + self.rules.max_wait

    def add(self, request: Request, purpose: Hashable = None) -> None:
        """It joins only those that have the same `purpose`. Raises InputError."""
        if extent := self.rules.measure(request.inputs):
            request.pieces = math.ceil(extent.rows / self.rules.max_size)
            self._add_piece(request, 0, (purpose, self.rules.kind(request.inputs)))
        else:
            self._alone.append(Piece(request, request.inputs, queued=time.monotonic()))
            self.rows += 1

    def retry(self, pieces: Sequence[Piece[Request]]) -> None:
        """Run each piece of a failed batch by itself and unpadded, before anything newer."""
        again = [piece for piece in pieces if piece.request.answer is None]
        self._alone.extendleft(reversed(again))
        self.rows += sum(piece.extent.rows for piece in again)

    def drop_answered(self) -> None:
        for piece in self.pieces:
            if piece.request.answer is None:
                continue
            if piece in self._alone:
                self._alone.remove(piece)
                self.rows -= piece.extent.rows
            else:
                self._drop(piece)

    def take(self, hungry: bool, now: float) -> Batch[Request] | None:
        """The next batch, if it is time for one to go.

        A batch that could still grow goes only to a `hungry` pipeline. In a busy one it would just
        wait further on, where nothing can join it. But once it is due, no full one overtakes it.
        """
        groups, full = sorted(self._groups.values(), key=_age), self.rules.max_size
        others_go = hungry or self._alone or any(each.rows >= full for each in groups)
        group = next((each for each in groups if self._is_due(each, now if others_go else 0)), None)
        if self._alone and not (group and _age(group) < self._alone[0].queued):
            self.rows -= (piece := self._alone.popleft()).extent.rows
            return Batch([piece], self.rules, piece.extent)
        if group is None:
            return None
        for piece in (chosen := self._choose(group)):
            self._drop(piece)
        for piece in chosen:
            if piece.index + 1 < piece.request.pieces and piece.request.answer is None:
                self._add_piece(piece.request, piece.index + 1, piece.kind)
        return Batch(chosen, self.rules, self.rules.extent_of([each.extent for each in chosen]))

    def _is_due(self, group: _Group[Request], now: float) -> bool:
        waited = now >= group.pieces[0].request.arrived + self.rules.max_wait
        return waited or group.rows >= self.rules.max_size or not self.has_room

    def _choose(self, group: _Group[Request]) -> list[Piece[Request]]:
        """The oldest piece, with the next that fit or, under padding, those that are most alike."""
        chosen, room = [], self.rules.max_size
        for piece in _alike(group.pieces) if self.rules.lengths else group.pieces:
            if piece.extent.rows > room:
                break
            chosen.append(piece)
            room -= piece.extent.rows
        while self.rules.lengths and _padding([each.extent for each in chosen]) > _MOST_PADDED:
            chosen.pop()
        return chosen

    def _add_piece(self, request: Request, index: int, kind: Hashable) -> None:
        inputs = request.inputs
        if request.pieces > 1:
            inputs = self.rules.cut(inputs, index * self.rules.max_size)
        extent = self.rules.measure(inputs)
        assert extent
        group = self._groups.setdefault(kind, _Group())
        group.pieces.append(Piece(request, inputs, index, extent, kind, time.monotonic()))
        group.rows += extent.rows
        self.rows += extent.rows

    def _drop(self, piece: Piece[Request]) -> None:
        group = self._groups[piece.kind]
        group.pieces.remove(piece)
        group.rows -= piece.extent.rows
        self.rows -= piece.extent.rows
        if not group.pieces:
            del self._groups[piece.kind]


def _age(group: _Group[Request]) -> float:
    return group.pieces[0].queued


def _alike(pieces: Sequence[Piece[Request]]) -> list[Piece[Request]]:
    """The first, and then the others by how much the two would have to be padded."""
    first = Extent(1, pieces[0].extent.lengths)
    return sorted(pieces, key=lambda each: _padding([first, Extent(1, each.extent.lengths)]))


def _padding(parts: Sequence[Extent]) -> float:
    """How many times as large as its parts a batch would be."""
    longest = math.prod(map(max, zip(*(each.lengths for each in parts), strict=True)))
    brought = sum(rows * math.prod(lengths) for rows, lengths in parts)
    return longest * sum(each.rows for each in parts) / brought
