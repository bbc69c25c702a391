"""Each session's last answer, kept in case the reply that carried it was lost."""

import threading
from collections.abc import Hashable

from stageline.common.errors import StageError
from stageline.common.stream import Answer, answer_size


class ReplyCache:
    """The last answers, by session. Past the limit, the oldest give way to an error."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0
        self._answers: dict[Hashable, tuple[Answer, int]] = {}  # with their sizes, oldest first
        self._lock = threading.Lock()

    def keep(self, session: Hashable, answer: Answer) -> None:
        with self._lock:
            self._answers[session] = answer, (size := answer_size(answer))
            self._held += size
            while self._held > self._limit and len(self._answers) > 1:
                self._held -= self._answers.pop(next(iter(self._answers)))[1]

    def recall(self, session: Hashable, id: int) -> Answer:
        gone = StageError(f"the reply for request {id} was lost, and it is no longer held", id)
        return self._answers.get(session, (gone, 0))[0]

    def forget(self, session: Hashable) -> None:
        with self._lock:
            self._held -= self._answers.pop(session, (None, 0))[1]
