"""What both ways to reach another machine provide."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.stages.stage import Found
from stageline.pipeline.worker.protocol import Report, Task


class Broken(OSError):
    """The error for a link, or a worker at its end, that is gone for good."""


class Away(NamedTuple):
    """A tensor that stays where it was computed, for a later stage to fetch."""

    reference: Any


class Reply(NamedTuple):
    """A worker's report, with what it has left in its slot."""

    report: Report
    outputs: Sequence[Any] = ()  # each an array, or `Away`


class Link(Protocol):
    """The way to one worker. One thread sends while another receives. Making it cannot fail."""

    def open(self) -> Report:
        """Upload the stage, and return its worker's first report."""

    def send(self, task: Task, inputs: Sequence[Any], stay: Sequence[bool] = ()) -> None:
        """Copy the inputs, and return at once. `stay` marks the outputs that may be `Away`."""

    def receive(self) -> Reply:
        """The reply to the oldest task. Raises Broken, also while there is none."""

    def close(self) -> None:
        """Any thread, at any time: free the other end, and make the other calls raise."""


class Transport(Protocol):
    """A module of this package. Its functions take its own kind of site."""

    def survey(self, site: Any, kind: str) -> Found:
        """Raises ConfigError if the site cannot be reached."""

    def connect(self, site: Any, part: Part, placement: Placement, probe: bool) -> Link:
        """A `probe` is there for a moment, beside a pipeline that may hold all resources."""
