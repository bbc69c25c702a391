"""A worker on this machine: a process of its own."""

import os
import pickle
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from stageline.pipeline.core.interpreter import describe_exit, start_module
from stageline.pipeline.worker.handle import WorkerHandle, one_way
from stageline.pipeline.worker.linux import growing_memory
from stageline.pipeline.worker.protocol import Report, WorkerInit
from stageline.pipeline.worker.slot import Slot


class WorkerProcess(WorkerHandle):
    """A child process. The kernel kills it when the *thread* that made it ends."""

    def __init__(self, init: WorkerInit, slots: Sequence[Slot]) -> None:
        fds = [slot.fd for slot in slots]
        with ExitStack() as theirs, ExitStack() as ours:
            tickets, inbox = map(ExitStack.enter_context, (ours, theirs), one_way())
            reports, outbox = map(ExitStack.enter_context, (ours, theirs), one_way())
            file = theirs.enter_context(os.fdopen(growing_memory("stageline-init"), "w+b"))
            pickle.dump(init._replace(slots=fds), file)
            file.seek(0)
            self._process = start_module(
                "stageline.pipeline.worker.main",
                *(os.getpid(), inbox.fileno(), outbox.fileno()),
                threads=init.placement.threads if init.part.function else 1,
                pass_fds=[inbox.fileno(), outbox.fileno(), *fds],
                stdin=file,
            )
            super().__init__(tickets, reports)
            self._watcher.start()
            ours.pop_all()

    def _live(self) -> Report:
        status = self._process.wait()  # older kernels and some sandboxes have no pidfds
        with suppress(OSError):  # whatever a Python stage has started may have the slots
            os.killpg(self._process.pid, signal.SIGKILL)
        cause = f"its worker {describe_exit(status)}{'' if self.loaded else ' while loading'}"
        return Report(0, "dead", error=cause)

    def _abort(self) -> None:
        self._process.kill()
