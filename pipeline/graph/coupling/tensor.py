"""A tensor as it is in a small batch and in a large one, and what was found on the way to it."""

from typing import NamedTuple

import numpy as np

from stageline.pipeline.graph.coupling.finding import Finding
from stageline.pipeline.graph.coupling.shapes import Known


class BatchTensor(NamedTuple):
    """A tensor in a small batch and in a large one.

    Along the axis that grows with a batch of n, index i belongs to row (i // run) % n.
    So `run` is 1 for [n, 8], 8 for that flattened, and 1 for its transpose flattened.
    """

    small: Known = Known()
    large: Known = Known()
    from_request: bool = False  # whether it depends on the inputs' values
    run: int = 1
    finding: Finding = Finding()

    @property
    def is_sized(self) -> bool:
        small, large = self.small.sizes, self.large.sizes
        return small is not None and large is not None and len(small) == len(large)

    @property
    def growing(self) -> list[int]:
        """The axes that are known to grow with the batch."""
        pairs = zip(self.small.shape or (), self.large.shape or (), strict=False)
        return [axis for axis, pair in enumerate(pairs) if None not in pair and len({*pair}) > 1]

    @property
    def is_computed(self) -> bool:
        return self.small.values is not None and self.large.values is not None

    @property
    def counts_rows(self) -> bool:
        """Whether it holds the batch's size, or something that follows from that."""
        small, large = self.small.values, self.large.values
        if small is None or large is None or self.growing:
            return False
        return np.asarray(small).tobytes() != np.asarray(large).tobytes()
