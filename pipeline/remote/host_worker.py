"""A worker in a `stageline worker`, as the front process sees it."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from stageline.common.arrays import Array
from stageline.pipeline.remote.host_link import HostLink
from stageline.pipeline.remote.link import as_death
from stageline.pipeline.remote.messages import Try, encode
from stageline.pipeline.worker.handle import WorkerHandle, one_way
from stageline.pipeline.worker.protocol import Report, Task, WorkerInit

_GRACE = 2.0  # seconds in which a host has to confirm a kill, or it is given up as a whole


class HostWorker(WorkerHandle):
    """The handle of a worker on a host.

    A gRPC call loads it and keeps it alive. Its reports and its death come by the host's link.
    It counts as alive until that says otherwise, since its reports write to slots here.
    """

    def __init__(self, init: WorkerInit, join: Callable[[], HostLink]) -> None:
        self.init, self._join = init, join
        self._call: Any = None
        self._outputs: list[Array] = []
        self._stopping, self._gone = threading.Event(), threading.Event()
        reports, self._outbox = one_way()
        super().__init__(reports)
        self._watcher.start()

    def try_out(self, inputs: Sequence[Array], task: Task = Task.RUN) -> None:
        try:
            self._link.send(encode(Try(self.init.stage, self.init.replica, task), inputs))
        except ValueError as error:
            self.reported(Report(self.init.birth, "failed", error=str(error)), [])

    def outputs(self) -> list[Array]:
        return self._outputs

    def clear(self) -> None:
        self._outputs = []

    def reported(self, report: Report, outputs: list[Array]) -> None:
        if report.outcome != "log":
            self._outputs = outputs
        with suppress(OSError):  # nobody listens any more
            self._outbox.sendall(report.encode())

    def ended(self, death: Report) -> None:
        if not self._gone.is_set():
            self._death = death
            self._gone.set()
            self._stopping.set()

    def close(self) -> None:
        super().close()
        self._outbox.close()

    def _live(self) -> Report:
        try:
            self._link = link = self._join()
            link.listen(self)
            self.reported(loaded := link.control.load(link.key, self.init, self._calling), [])
        except Exception as error:
            return self._death if self._gone.is_set() and self._link.broken else as_death(error)
        if loaded.error:
            return loaded
        self._stopping.wait()
        if not self._gone.wait(_GRACE):
            link.close("it does not answer")
            self._gone.wait()
        return self._death

    def _calling(self, call: Any) -> None:
        self._call = call
        if self._stopping.is_set():
            call.cancel()

    def _abort(self) -> None:
        self._stopping.set()
        if self._call is not None:
            self._call.cancel()
