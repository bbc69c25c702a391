"""A version of a pipeline: what requests are checked against, and then run by."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from stageline.common.arrays import Array, Inputs
from stageline.common.errors import StagelineError
from stageline.common.stream import Wanted
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.generation.tokenizer import Tokenizer
from stageline.pipeline.graph.signature import Signature
from stageline.pipeline.planner.placing import Placed
from stageline.pipeline.runtime.holding import signature_of
from stageline.pipeline.runtime.metrics import Metrics
from stageline.pipeline.runtime.selection import Selection, selector
from stageline.pipeline.runtime.warmup import WarmUp


class Outdated(StagelineError):
    """The refusal of a request that was made for the configuration before a reload.

    Its inputs may have other types or another order now, or its text other tokens. So its caller's
    thread makes it again. Users never see this.
    """


@dataclass(frozen=True, eq=False)
class Version:
    """A Plan with its configuration, and all that follows from the two."""

    plan: Plan
    config: Config
    line: list[Placed]  # its stages as they were placed, also those of hosts that are away
    folder: Path  # of its files
    signature: Signature
    tokenizer: Tokenizer | None
    warm_up: WarmUp
    metrics: Metrics
    replaced: frozenset[str] = frozenset()  # the weights that are no longer those of its model

    @classmethod
    def of(
        cls,
        plan: Plan,
        config: Config,
        line: list[Placed],
        folder: Path,
        before: "Version | None" = None,
    ) -> Self:
        """It counts on from the one `before`, and has to run its sample if that one did."""
        tokenizer = Tokenizer(plan.text) if plan.text else None
        warm_up = WarmUp(plan, config, must_pass=bool(before and before.warm_up.has_passed))
        metrics = before.metrics.continued(plan) if before else Metrics(plan)
        return cls(plan, config, line, folder, signature_of(plan), tokenizer, warm_up, metrics)

    @cached_property
    def select(self) -> Callable[[Wanted], Selection]:
        return selector(self.plan)

    def check(self, inputs: Inputs, wanted: Wanted = None) -> list[Array]:
        """A request's inputs, in the Plan's order and types. Raises InputError."""
        unused = () if wanted is None else self.select(wanted).unused
        return self.signature.check_all(inputs, unused)

    def with_weights(self, plan: Plan, names: Iterable[str] = ()) -> Self:
        replaced = self.replaced.union(names)
        return replace(self, plan=plan, signature=signature_of(plan), replaced=replaced)

    def with_cuts(self, plan: Plan, folder: Path) -> Self:
        return replace(
            self.with_weights(replace(plan, text=self.plan.text)),
            folder=folder,
            warm_up=WarmUp(plan, self.config, must_pass=self.warm_up.has_passed),
            metrics=self.metrics.continued(plan),
        )
