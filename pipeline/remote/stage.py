"""A stage at the end of a link, run one request at a time, to try it out."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import Part, Placement, Site
from stageline.pipeline.remote import transport
from stageline.pipeline.remote.link import Broken, Reply
from stageline.pipeline.stages.stage import Outputs, Ran, Upcoming
from stageline.pipeline.worker.protocol import Ready, Report, Task

Value = TypeVar("Value")


class RemoteStage:
    """A `Stage` on another machine. It raises what that raised, and Broken past the `timeout`."""

    on_cpu: Sequence[str] = ()

    def __init__(self, site: Site, part: Part, placement: Placement) -> None:
        self._timeout = site.timeout
        self._link = transport(site).connect(site, part, placement, probe=True)
        try:
            self.device_name, self.replay, *_ = Ready.read(_checked(self._in_time(self._link.open)))
        except BaseException:
            self.close()
            raise

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        """The way there and back counts as copying."""
        started = time.monotonic()
        reply = self._ask(Task.RUN, inputs)
        outputs.write(reply.outputs)
        return Ran("eager", time.monotonic() - started - reply.report.compute)

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        return list(map(tuple, json.loads(self._ask(Task.TIME, inputs).report.detail)))

    def close(self) -> None:
        self._link.close()

    def _ask(self, task: Task, inputs: Sequence[Array]) -> Reply:
        self._link.send(task, inputs)
        _checked((reply := self._in_time(self._link.receive)).report)
        return reply

    def _in_time(self, wait: Callable[[], Value]) -> Value:
        deadline = time.monotonic() + self._timeout
        timer = threading.Timer(min(self._timeout, threading.TIMEOUT_MAX), self._link.close)
        timer.daemon = True
        timer.start()
        try:
            return wait()
        except Broken:
            if time.monotonic() < deadline:
                raise
            raise Broken(
                f"it did not finish in {self._timeout:g} s; raise `load_timeout`"
            ) from None
        finally:
            timer.cancel()


def _checked(report: Report) -> Report:
    if report.error:
        raise (ConfigError if report.outcome == "unsupported" else RuntimeError)(report.error)
    return report
