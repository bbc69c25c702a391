"""`Pipeline`: a model running in stages, for the program that started it."""

import os
from collections.abc import Iterable
from typing import Any

from numpy.typing import ArrayLike

from stageline.pipeline.calls import EngineStream, infer
from stageline.pipeline.config import Config
from stageline.pipeline.configure import Source, configure
from stageline.pipeline.session import Session
from stageline.pipeline.start import start
from stageline.pipeline.unread import Unread
from stageline.proto.arrays import Inputs
from stageline.proto.calls import Calls
from stageline.proto.errors import PipelineStopped
from stageline.proto.result import Result
from stageline.proto.stream import Stream
from stageline.proto.waiting import RUN_TIMEOUT, Wait


class Pipeline(Calls):
    """A model running in stages, each in a worker process. Make one with `from_config`."""

    def __init__(self, config: Config) -> None:
        self._owner = os.getpid()
        self._supervisor = start(config)
        self._engine = self._supervisor.engine
        self._session = Session(self._engine, Unread(config.queue.unread))

    @classmethod
    def from_config(cls, source: Source) -> "Pipeline":
        """Start from a YAML file's path or a dict. Returns once every stage is loaded and warm."""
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

    def infer(self, inputs: Inputs, *, timeout: float | None = None) -> Result:
        self._check_owner()
        return infer(self._engine, inputs, Wait(timeout))

    def stop(self, *, timeout: float | None = None) -> None:
        self._check_owner()
        self._supervisor.stop(timeout)

    def describe(self) -> dict[str, Any]:
        return self._supervisor.describe()

    def metrics(self) -> str:
        return self._engine.metrics.text()

    def close(self) -> None:
        """Stop the pipeline."""
        if os.getpid() == self._owner:
            self.stop()

    def _stream(self, source: Iterable[Inputs], max_in_flight: int | None) -> Stream[Inputs, Any]:
        self._check_owner()
        return EngineStream(self._engine, source, lambda inputs: inputs, max_in_flight)

    def _check_owner(self) -> None:
        if os.getpid() != self._owner:
            raise PipelineStopped(
                "a pipeline does not survive a fork; start one in this process, "
                "or share one through `stageline serve`"
            )
