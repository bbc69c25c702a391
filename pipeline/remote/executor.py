"""The far end of a link: an ordinary worker, on slots of its own."""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from stageline.common.arrays import Array
from stageline.pipeline.core.ort import explain
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.graph.reader import read_model
from stageline.pipeline.remote.link import Broken, Reply
from stageline.pipeline.worker.process import WorkerProcess
from stageline.pipeline.worker.protocol import PASSED, Report, Task, WorkerInit
from stageline.pipeline.worker.slot import Slot

_SLOTS = 3  # one being filled, one being run and one being read


class Executor:
    """A stage that runs for a pipeline elsewhere. One thread may send while another receives.

    Make it on a thread that outlives it, since its process dies with that thread.
    """

    def __init__(self, part: Part, placement: Placement) -> None:
        if not part.function:
            read_model(Path(part.path))  # which refuses one that names files outside its folder
        tensors = len(part.inputs) + len(part.outputs)
        self._reads, self._writes = range(len(part.inputs)), range(len(part.inputs), tensors)
        init = WorkerInit(part, placement, self._reads, self._writes, self._reads, tensors)
        with ExitStack() as stack:
            self._slots = [
                stack.enter_context(closing(Slot.create(tensors))) for _ in range(_SLOTS)
            ]
            self._worker = stack.enter_context(closing(WorkerProcess(init, self._slots)))
            self._resources = stack.pop_all()
        self._numbers, self._room = itertools.cycle(range(_SLOTS)), threading.Semaphore(_SLOTS)
        self._sent: deque[tuple[Slot, str]] = deque()  # each with what kept it from being filled
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._being_read: Slot | None = None  # it holds the last reply's outputs
        self._closed = False

    def open(self) -> Report:
        with self._receiving:
            return self._next_report()

    def send(self, task: Task, inputs: Sequence[Array]) -> None:
        self._room.acquire()
        with self._sending:
            self.check()
            slot, problem = self._slots[number := next(self._numbers)], ""
            try:
                if task is not Task.SKIP:
                    slot.write(self._reads, inputs, keep=())
            except (MemoryError, ValueError) as error:
                task, problem = Task.SKIP, explain(error)
            self._sent.append((slot, problem))
            self._worker.send([number], task)

    def receive(self) -> Reply:
        """The outputs are views, which hold until the next call."""
        with self._receiving:
            if self._being_read:
                self._being_read.trim()
                self._room.release()
            report = self._next_report()
            self._being_read, problem = self._sent.popleft()
            if problem:
                return Reply(Report(report.serial, "failed", error=problem))
            ran = report.outcome in PASSED
            return Reply(report, list(map(self._being_read.read, self._writes)) if ran else ())

    def check(self) -> None:
        if self._closed or not self._worker.alive:
            raise Broken(self._worker.finish().error)

    def kill(self) -> None:
        """Any thread, at any time: make `receive` raise."""
        self._worker.kill("its link was closed")

    def close(self) -> None:
        """Likewise, and free everything."""
        self._closed = True
        self.kill()
        self._room.release()
        with self._sending, self._receiving:
            self._being_read = None
            self._resources.close()

    def _next_report(self) -> Report:
        report = self._worker.finish() if self._closed else self._worker.next_report()
        if report.outcome == "dead" and self._worker.loaded:
            raise Broken(report.error)
        return report
