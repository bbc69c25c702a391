"""Where accepted requests wait to be joined into batches. It only decides, and copies nothing."""

import math
import time
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from stageline.common.arrays import Array
from stageline.common.errors import InputError
from stageline.pipeline.runtime.batch import Batch, Piece
from stageline.pipeline.runtime.request import Request

MAX_PIECES = 1 << 16


def rows_of(inputs: Sequence[Array]) -> int:
    """0 for inputs that cannot be cut or joined. They are the model's to judge, as they are."""
    counts = {len(array) if array.ndim else 0 for array in inputs}
    return counts.pop() if len(counts) == 1 else 0


def check_size(inputs: Sequence[Array], max_size: int) -> None:
    if (rows := rows_of(inputs)) > MAX_PIECES * max_size:
        raise InputError(
            f"the request has {rows:,} rows, and the limit is {MAX_PIECES:,} batches of "
            f"{max_size:,}; send fewer at once, or raise `batching.max_size`"
        )


@dataclass(eq=False)
class _Group:
    """Pieces that can be joined, oldest first."""

    pieces: deque[Piece] = field(default_factory=deque)
    rows: int = 0


class Batcher:
    """Waiting pieces, by the shape of their rows.

    A request with more rows than a batch has only one piece here at a time. The next joins at the
    back when that goes, so a large request takes turns with the others.
    """

    def __init__(self, max_size: int, max_wait: float, depth: int) -> None:
        self._max_size, self._max_wait, self._limit = max_size, max_wait, depth * max_size
        self._groups: dict[Hashable, _Group] = {}
        self._alone: deque[Piece] = deque()
        self._rows = 0

    @property
    def has_room(self) -> bool:
        return self._rows < self._limit

    @property
    def pieces(self) -> list[Piece]:
        return [*self._alone, *(each for group in self._groups.values() for each in group.pieces)]

    @property
    def deadline(self) -> float:
        """When the oldest request has waited long enough for company."""
        firsts = (group.pieces[0].request.arrived for group in self._groups.values())
        return min(firsts, default=math.inf) + self._max_wait

    def add(self, request: Request) -> None:
        if rows := rows_of(request.inputs):
            request.pieces = math.ceil(rows / self._max_size)
            self._add_piece(request, 0)
        else:
            self._alone.append(Piece(request, 0, request.inputs, 1, time.monotonic()))
            self._rows += 1

    def retry(self, pieces: Sequence[Piece]) -> None:
        """Run each piece of a failed batch by itself, before anything newer."""
        again = [piece for piece in pieces if piece.request.answer is None]
        self._alone.extendleft(reversed(again))
        self._rows += sum(piece.rows for piece in again)

    def drop_answered(self) -> None:
        for piece in self.pieces:
            if piece.request.answer is None:
                continue
            if piece in self._alone:
                self._alone.remove(piece)
                self._rows -= piece.rows
            else:
                self._drop(piece)

    def take(self, hungry: bool, now: float) -> Batch | None:
        """The next batch, if it is time for one to go.

        A batch that could still grow goes only to a `hungry` pipeline. In a busy one it would just
        wait further on, where nothing can join it. But once it is due, no full one overtakes it.
        """
        groups = sorted(self._groups.values(), key=lambda group: group.pieces[0].queued)
        others_go = hungry or self._alone or any(each.rows >= self._max_size for each in groups)
        group = next((each for each in groups if self._is_due(each, now if others_go else 0)), None)
        if self._alone and not (group and group.pieces[0].queued < self._alone[0].queued):
            self._rows -= self._alone[0].rows
            return Batch([self._alone.popleft()])
        if group is None:
            return None
        chosen, room = [], self._max_size
        while group.pieces and (piece := group.pieces[0]).rows <= room:
            self._drop(piece)
            chosen.append(piece)
            room -= piece.rows
        for piece in chosen:
            if piece.index + 1 < piece.request.pieces and piece.request.answer is None:
                self._add_piece(piece.request, piece.index + 1)
        return Batch(chosen)

    def _is_due(self, group: _Group, now: float) -> bool:
        waited = now >= group.pieces[0].request.arrived + self._max_wait
        return waited or group.rows >= self._max_size or not self.has_room

    def _add_piece(self, request: Request, index: int) -> None:
        start = index * self._max_size
        inputs = [array[start : start + self._max_size] for array in request.inputs]
        piece = Piece(request, index, inputs, len(inputs[0]), time.monotonic())
        group = self._groups.setdefault(_key(piece), _Group())
        group.pieces.append(piece)
        group.rows += piece.rows
        self._rows += piece.rows

    def _drop(self, piece: Piece) -> None:
        group = self._groups[key := _key(piece)]
        group.pieces.remove(piece)
        group.rows -= piece.rows
        self._rows -= piece.rows
        if not group.pieces:
            del self._groups[key]


def _key(piece: Piece) -> Hashable:
    return tuple(array.shape[1:] for array in piece.inputs)
