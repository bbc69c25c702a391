"""What `verify` finds: how far each tensor is from the reference, and how far it may be."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stageline.pipeline.core.difference import widened
from stageline.pipeline.core.plan import Placement

# Why a tensor's values were not compared, or why that they agree shows nothing.
Gap = Literal["random", "empty", "not finite", "constant"]


class Tolerance(NamedTuple):
    """The difference that is allowed, as a share of a tensor's largest value."""

    fp32: float  # lower precisions get a multiple of it
    least: float = 0.0
    quantized: float = 0.0  # the least where dynamic quantization may have rounded otherwise

    def on(self, placements: Iterable[Placement], float16: bool = False) -> float:
        return max(self.least, widened(self.fp32, placements, float16))


@dataclass(frozen=True)
class Comparison:
    """One tensor's difference from the reference."""

    stage: str | None  # None: a result of the whole pipeline
    device: str | None
    tensor: str
    difference: float | Gap
    tolerance: float
    of: str | None = None  # which of a sequence's results it is, such as "request 2"

    @property
    def agrees(self) -> bool | None:
        """None if it was not compared."""
        return None if isinstance(self.difference, str) else self.difference <= self.tolerance


@dataclass(frozen=True)
class Verdict:
    """The outcome of `verify`."""

    comparisons: list[Comparison]  # of each stage's outputs, and then of the pipeline's
    first_wrong: Comparison | None  # which may be a tensor inside a stage

    @property
    def passed(self) -> bool:
        """A draw has no right value. Any other gap is one that a better sample would close."""
        closable = any(
            each.agrees is None and each.difference != "random" for each in self.comparisons
        )
        return not (self.first_wrong or closable) and any(each.agrees for each in self.comparisons)


def first_wrong(comparisons: Sequence[Comparison]) -> Comparison | None:
    return next((each for each in comparisons if each.agrees is False), None)
