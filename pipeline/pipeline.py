"""`Pipeline`: a model running in stages, for the program that started it."""

import os
import weakref
from collections.abc import Generator, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from stageline.common.arrays import Array, Inputs
from stageline.common.calls import Calls
from stageline.common.errors import PipelineStopped
from stageline.common.generation import Question, Token
from stageline.common.memory import reuse_freed_pages
from stageline.common.result import Result
from stageline.common.sequence import SequenceCalls
from stageline.common.stream import Stream, Wanted, wanted_of
from stageline.common.waiting import RUN_TIMEOUT, Wait, uninterrupted
from stageline.pipeline.config.configure import Source, configure, reread
from stageline.pipeline.config.keys import Config
from stageline.pipeline.probe.trace import inspect
from stageline.pipeline.runtime.answers import generate
from stageline.pipeline.runtime.calls import EngineStream, Order, infer
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.holding import first_state
from stageline.pipeline.runtime.latest import LatestStream
from stageline.pipeline.runtime.metrics import as_text
from stageline.pipeline.runtime.rebalancer import Rebalancer
from stageline.pipeline.runtime.sequence import LocalSequence
from stageline.pipeline.runtime.session import Session
from stageline.pipeline.runtime.start import start
from stageline.pipeline.runtime.switching import Switcher

if TYPE_CHECKING:
    from stageline.pipeline.planner.params import Params


class Pipeline(Calls):
    """A model running in stages, each in a worker process. Make one with `from_config`.

    It stops when it is closed, when nothing refers to it any more, and when the program exits.
    """

    def __init__(self, config: Config) -> None:
        self._owner = os.getpid()
        self._engine = start(config)
        reuse_freed_pages()
        self._session = Session(self._engine)
        self._switcher = Switcher(self._engine)
        self._rebalancer = Rebalancer(self._switcher)
        weakref.finalize(self, _let_go, self._engine, self._owner).atexit = False

    @classmethod
    def from_config(cls, source: Source) -> "Pipeline":
        """Start from a YAML file, a bundle or a dict. Returns once every stage is warm."""
        return cls(configure(source))

    def set_input(self, name: str, array: ArrayLike) -> None:
        self._check_owner()
        self._session.set_inputs({name: array})

    def run(self, *, timeout: float | None = RUN_TIMEOUT) -> int:
        self._check_owner()
        return self._session.run(Wait(timeout))

    def get_output(self, *, timeout: float | None = None) -> Result:
        self._check_owner()
        return self._session.get_output(Wait(timeout))

    def infer(
        self, inputs: Inputs, *, timeout: float | None = None, outputs: Iterable[str] | None = None
    ) -> Result:
        self._check_owner()
        return infer(self._engine, inputs, Wait(timeout), wanted=wanted_of(outputs))

    def sequence(self) -> SequenceCalls:
        self._check_owner()
        return LocalSequence(self._engine, self._check_owner)

    def inspect(self, inputs: Inputs, tensors: Iterable[str]) -> dict[str, Array]:
        """Inner tensors by name, as their stages' devices compute them.

        This is for debugging. It takes seconds, and holds a second copy of one stage at a time.
        A `state` is as at the start of a sequence.
        """
        self._check_owner()
        self._engine.check_open()
        self._engine.touch()
        self._engine.files.restore()
        names = [tensors] if isinstance(tensors, str) else list(tensors)
        version = self._engine.version
        plan, given = version.plan, version.signature.check_all(inputs)
        order = [*(spec.name for spec in plan.given), *(each.input for each in plan.state)]
        arrays = dict(zip(order, [*given, *first_state(plan, given)], strict=True))
        return inspect(plan, [arrays[spec.name] for spec in plan.inputs], names)

    def load_params(self, source: "Params") -> None:
        """Replace some or all of the weights, by name, from a dict or a safetensors file.

        Each request sees only old weights or only new ones. After an error nothing has changed,
        but an interrupt does not take the new weights back.
        """
        self._check_owner()
        uninterrupted(partial(self._switcher.load_params, source))

    def reload(self, source: Source | None = None) -> None:
        """Switch to another YAML file, bundle or dict, or read the same files again.

        Each request runs on the old version or on the new. After an error, the old one goes on.
        """
        self._check_owner()
        uninterrupted(partial(self._reload, source))

    def rebalance(self) -> bool:
        """Move measured cuts to fit the stages' times since the last call, if that clearly pays.

        Returns whether any has moved. It needs some requests to go by.
        """
        self._check_owner()
        return uninterrupted(self._rebalancer.rebalance)

    def stop(self, *, timeout: float | None = None) -> None:
        self._check_owner()
        self._engine.stop(timeout)

    def describe(self) -> dict[str, Any]:
        return self._engine.describe()

    def metrics(self) -> str:
        return as_text(self._engine.collect)

    def close(self) -> None:
        """Stop the pipeline."""
        if os.getpid() == self._owner:
            self.stop()

    def _reload(self, source: Source | None) -> None:
        with self._switcher.counted():
            config = configure(source) if source is not None else reread(self._engine.config)
            self._switcher.reload(config)

    def _stream(
        self, source: Iterable[Inputs], max_in_flight: int | None, wanted: Wanted, latest: bool
    ) -> Stream[Inputs, Any]:
        self._check_owner()
        kind = LatestStream if latest else EngineStream
        return kind(self._engine, source, partial(self._order, wanted), max_in_flight)

    def _generate(self, question: Question, timeout: float | None) -> Generator[Token, None, None]:
        self._check_owner()
        return generate(self._engine, question, Wait(timeout), owner=self)

    def _order(self, wanted: Wanted, inputs: Inputs) -> Order:
        """A method, so that an open stream keeps the pipeline from being collected."""
        return inputs, wanted

    def _check_owner(self) -> None:
        if os.getpid() != self._owner:
            raise PipelineStopped(
                "a pipeline does not survive a fork; start one in this process, "
                "or share one through `stageline serve`"
            )


def _let_go(engine: Engine, owner: int) -> None:
    if os.getpid() == owner:
        engine.drain(0)
