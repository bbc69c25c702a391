"""The queue in which requests wait for room.

It is first come, first served, until the first in line has used up half of the time in which it
needs its result. From then on the newest goes first. Under lasting overload, a strict order would
admit every request just before its deadline, and finish none of them.
"""

from collections import OrderedDict

from stageline.pipeline.runtime.request import Request


class AdmissionQueue:
    """Requests that are neither accepted nor refused yet, in their order of arrival."""

    def __init__(self) -> None:
        self._requests: OrderedDict[Request, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Request) -> None:
        self._requests[request] = None

    def remove(self, request: Request) -> bool:
        """Returns whether it was here."""
        return self._requests.pop(request, False) is None

    def pop(self, now: float) -> Request:
        first = next(iter(self._requests))
        return self._requests.popitem(last=(first.arrived + first.deadline) / 2 < now)[0]
