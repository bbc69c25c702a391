"""Where accepted requests wait to be joined into batches. It only decides, and copies nothing."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

from stageline.pipeline.runtime.batch import Batch, Piece
from stageline.pipeline.runtime.request import Request
from stageline.proto.arrays import Array


class Pool:
    def __init__(self, max_size: int, max_wait: float, depth: int) -> None:
        self.max_size = max_size
        self._max_wait = max_wait
        self._limit = depth * max_size
        self._pieces: deque[Piece] = deque()
        self._rows = 0

    @property
    def has_room(self) -> bool:
        return self._rows < self._limit

    @property
    def requests(self) -> list[Request]:
        return [piece.request for piece in self._pieces]

    @property
    def deadline(self) -> float:
        """When the oldest request has waited long enough for company."""
        return self._pieces[0].request.arrived + self._max_wait if self._pieces else math.inf

    def add(self, request: Request, inputs: Sequence[Array]) -> None:
        """A request with more rows than a batch has is cut into micro-batches."""
        counts = {len(array) if array.ndim else 0 for array in inputs}
        rows = counts.pop()
        if not rows or counts:
            pieces = [Piece(request, 0, inputs, rows=1)]  # it is the model's to judge, as it is
        else:
            size = self.max_size
            cuts = ([array[at : at + size] for array in inputs] for at in range(0, rows, size))
            pieces = [
                Piece(request, i, cut, len(cut[0]), alone=False) for i, cut in enumerate(cuts)
            ]
        request.pieces = len(pieces)
        self._pieces += pieces
        self._rows += sum(piece.rows for piece in pieces)

    def retry(self, pieces: Sequence[Piece]) -> None:
        """Run each piece of a failed batch by itself, before anything newer."""
        for piece in reversed(pieces):
            if piece.request.answer is None:
                piece.alone = True
                self._pieces.appendleft(piece)
                self._rows += piece.rows

    def remove(self, request: Request) -> None:
        self._drop([piece for piece in self._pieces if piece.request is request])

    def take(self, hungry: bool, now: float) -> Batch | None:
        """The oldest piece and those that can join it, if it is time for them to go.

        A batch that could still grow goes only to a `hungry` pipeline. In a busy one it would just
        wait further on, where nothing can join it.
        """
        if not self._pieces:
            return None
        first = self._pieces[0]
        due = first.alone or not self.has_room or (hungry and now >= self.deadline)
        if not due and self._rows < self.max_size:
            return None
        chosen, room = [], self.max_size
        for piece in self._pieces:
            if piece is first or _can_join(first, piece):
                if piece.rows > room:
                    room = 0
                else:
                    chosen.append(piece)
                    room -= piece.rows
            if first.alone or not room:
                break
        else:
            if not due:
                return None
        self._drop(chosen)
        return Batch(chosen)

    def _drop(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._pieces.remove(piece)
            self._rows -= piece.rows


def _can_join(first: Piece, piece: Piece) -> bool:
    pairs = zip(first.inputs, piece.inputs, strict=True)
    return not piece.alone and all(a.shape[1:] == b.shape[1:] for a, b in pairs)
