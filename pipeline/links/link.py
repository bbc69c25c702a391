"""What both ways to reach another machine provide."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from stageline.pipeline.plan import Part, Placement
from stageline.pipeline.stages.stage import Found
from stageline.pipeline.ticket import Hello, Outcome
from stageline.proto.errors import ConfigError

Task = Literal["run", "time", "skip"]


class Broken(OSError):
    """The link, or the stage at its end, is gone for good."""


class Away(NamedTuple):
    """A tensor that stays where it was computed, for a later stage to fetch."""

    reference: Any


class Reply(NamedTuple):
    outcome: Outcome
    error: str = ""
    compute: float = 0.0
    copy: float = 0.0
    outputs: Sequence[Any] = ()  # each an array, or `Away`
    kernels: Sequence[tuple[str, float]] = ()
    hello: Hello | None = None

    def checked(self) -> "Reply":
        """Raises the error, as the stage raised it over there."""
        if self.error:
            raise (ConfigError if self.outcome == "unsupported" else RuntimeError)(self.error)
        return self


class Link(Protocol):
    """One thread sends while another receives. Making one takes no time, and cannot fail."""

    def open(self) -> Hello:
        """Upload the stage and load it."""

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

    def connect(self, site: Any, part: Part, placement: Placement, guest: bool = False) -> Link:
        """A `guest` is there for a moment, beside a pipeline that may hold all resources."""
