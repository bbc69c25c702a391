"""The queue in which requests wait for room.

It is first come, first served, until the first in line has used up half of the time in which it
needs its result. From then on the newest goes first. Under lasting overload, a strict order would
admit every request just before its deadline, and finish none of them.
"""

from collections import OrderedDict

from stageline.pipeline.runtime.request import Request


class AdmissionQueue(OrderedDict[Request, None]):
    """Requests that no instance has, in their order of arrival."""

    def put_back(self, requests: list[Request]) -> None:
        """Those that were accepted, and that their instance has given up."""
        for request in sorted(requests, key=lambda each: -each.id):
            request.spent.clear()  # in stages that the next instance may not have
            self[request] = None
            self.move_to_end(request, last=False)

    def take(self, now: float) -> Request:
        first = next(iter(self))
        return self.popitem(last=(first.arrived + first.deadline) / 2 < now)[0]
