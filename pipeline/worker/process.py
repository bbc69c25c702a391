"""A worker on this machine: a process of its own."""

import os
import pickle
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from stageline.common.arrays import Array
from stageline.pipeline.core.interpreter import describe_exit, start_module
from stageline.pipeline.worker.handle import WorkerHandle, one_way
from stageline.pipeline.worker.linux import growing_memory
from stageline.pipeline.worker.machine import Machine
from stageline.pipeline.worker.protocol import (
    PASSED,
    Descriptors,
    Report,
    Task,
    Ticket,
    WorkerInit,
)


class WorkerProcess(WorkerHandle):
    """A child process. The kernel kills it when the *thread* that made it ends."""

    def __init__(self, init: WorkerInit, machine: Machine) -> None:
        self._init, self._machine, self._node = init, machine, init.topology.nodes[init.stage]
        self._trying = False
        with ExitStack() as theirs, ExitStack() as ours:
            self._own = ours.enter_context(closing(machine.create_slot()))
            reports, outbox = map(ExitStack.enter_context, (ours, theirs), one_way())
            onward = init.topology.hands_to[init.stage]
            fds = Descriptors(
                [slot.fd for slot in (*machine.slots, self._own)],
                machine.inboxes[init.stage, init.replica][0],
                {each: ends[1] for each, ends in machine.inboxes.items() if each[0] in onward},
                outbox.fileno(),
            )
            file = theirs.enter_context(os.fdopen(growing_memory("stageline-init"), "w+b"))
            pickle.dump((init, fds), file)
            file.seek(0)
            self._process = start_module(
                "stageline.pipeline.worker.main",
                os.getpid(),
                threads=init.placement.threads if init.part.function else 1,
                pass_fds=fds.every,
                stdin=file,
            )
            super().__init__(reports)
            self._watcher.start()
            self._resources = ours.pop_all()

    def try_out(self, inputs: Sequence[Array], task: Task = Task.RUN) -> None:
        tensors = dict(zip(self._node.reads, inputs, strict=task < Task.BATCH))
        self._own.write(list(tensors), list(tensors.values()), keep=())
        self._trying = True
        self._machine.ask(self._init, task)

    def outputs(self) -> list[Array]:
        return [self._own.read(tensor).copy() for tensor in self._node.writes]

    def clear(self) -> None:
        self._own.empty()

    def receive(self) -> list[Report]:
        if reports := super().receive():
            self._trying = False
        return reports

    def dismiss(self) -> None:
        if self._trying or not self.latest or self.latest.serial != self._last_ticket()[0]:
            self._abort()
        elif self.alive:
            self._machine.ask(self._init, Task.EXIT)
            self._stop_listening()  # it may be paused, and then `finish` has to kill it

    def close(self) -> None:
        self.dismiss()
        self.finish()
        # It reports a run before it hands the ticket on, and may have died in between.
        serial, slot, task, _, route = self._last_ticket()
        if self.latest and self.latest.serial == serial and self.latest.outcome in PASSED:
            again = self._machine.ticket.pack(serial, slot, task, self._init.stage, route)
            for stage in self._init.topology.hands_to[self._init.stage]:
                if route[stage]:
                    self._machine.post((stage, route[stage] - 1), [again])
        self._resources.close()

    def _last_ticket(self) -> Ticket:
        return self._machine.ticket.unpack_from(self._own.note)

    def _live(self) -> Report:
        note = self._own.note
        status = self._process.wait()  # older kernels and some sandboxes have no pidfds
        with suppress(OSError):  # whatever a Python stage has started may have the slots
            os.killpg(self._process.pid, signal.SIGKILL)
        cause = f"its worker {describe_exit(status)}{'' if self.latest else ' while loading'}"
        return Report(self._machine.ticket.unpack_from(note)[0], "dead", error=cause)

    def _abort(self) -> None:
        self._process.kill()
