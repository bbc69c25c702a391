"""The queue in which requests wait for room.

It is first come, first served, until the first in line has used up half of the time in which it
needs its result. From then on the newest goes first. Under lasting overload, a strict order would
admit every request just before its deadline, and finish none of them.
"""

from collections import OrderedDict

from stageline.pipeline.runtime.request import Request


class AdmissionQueue(OrderedDict[Request, None]):
    """Requests that are neither accepted nor refused yet, in their order of arrival."""

    def take(self, now: float) -> Request:
        first = next(iter(self))
        return self.popitem(last=(first.arrived + first.deadline) / 2 < now)[0]
