"""The numbers of a client's runs, and which of them got no reply."""

import itertools
import threading

from stageline.proto import pipeline_pb2 as pb


class Tags:
    """The lost ones are kept as ranges, so that a loop of retries takes no room."""

    def __init__(self) -> None:
        self.new = itertools.count(1).__next__
        self._last_by_first: dict[int, int] = {}
        self._first_by_last: dict[int, int] = {}
        self._lock = threading.Lock()

    def lose(self, tag: int) -> None:
        with self._lock:
            first, last = (
                self._first_by_last.pop(tag - 1, tag),
                self._last_by_first.pop(tag + 1, tag),
            )
            self._last_by_first[first], self._first_by_last[last] = last, first

    def lost(self) -> list[pb.Tags]:
        with self._lock:
            return [pb.Tags(first=first, last=last) for first, last in self._last_by_first.items()]
