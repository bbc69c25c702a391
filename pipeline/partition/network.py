"""The measured links between machines, and what it costs to send tensors over them."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from stageline.pipeline.core.plan import Cluster, Site
from stageline.pipeline.partition.places import Floats

Ends = tuple[Site | None, Site | None]  # from and to; None is the front process's machine
Size = TypeVar("Size", float, Floats)  # in bytes


class LinkSpeed(NamedTuple):
    """One direction of one link."""

    delay: float  # seconds
    seconds_per_byte: float


class Network(NamedTuple):
    """The measured links. Two machines that have none between them go through the front."""

    links: Mapping[Ends, LinkSpeed] = {}

    def route(self, ends: Ends) -> list[Ends]:
        """No link is needed within a machine. But each stage in a cluster may have its own."""
        origin, target = ends
        if origin == target and not isinstance(origin, Cluster):
            return []
        if ends in self.links:
            return [ends]
        return [leg for leg in ((origin, None), (None, target)) if any(leg)]

    def latency(self, ends: Ends, size: Size) -> Size:
        """The seconds until it has arrived. The front relays only what it has whole."""
        speeds = [self.links[leg] for leg in self.route(ends)]
        return sum(s.delay for s in speeds) + size * sum(s.seconds_per_byte for s in speeds)

    def period(self, ends: Ends, size: Size) -> Size:
        """The seconds between arrivals, with many on their way."""
        return size * max((self.links[leg].seconds_per_byte for leg in self.route(ends)), default=0)
