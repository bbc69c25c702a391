"""Each session's last answer, kept in case the reply that carried it was lost."""

import threading

from stageline.common.errors import StageError
from stageline.common.stream import Answer, answer_size


class ReplyCache:
    """The last answers, by id. Past the limit, the oldest give way to an error that says so."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0
        self._answers: dict[int, tuple[Answer, int]] = {}  # with their sizes, by id, oldest first
        self._lock = threading.Lock()

    def keep(self, answer: Answer) -> None:
        with self._lock:
            self._answers[answer.id] = answer, (size := answer_size(answer))
            self._held += size
            while self._held > self._limit and len(self._answers) > 1:
                self._held -= self._answers.pop(next(iter(self._answers)))[1]

    def recall(self, id: int) -> Answer:
        gone = StageError(f"the reply for request {id} was lost, and it is no longer held", id)
        return self._answers.get(id, (gone, 0))[0]

    def forget(self, id: int) -> None:
        with self._lock:
            self._held -= self._answers.pop(id, (None, 0))[1]
