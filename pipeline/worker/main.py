"""The worker process: loads one stage, and has it serve.

python -m stageline.pipeline.worker.main PARENT < init.pickle
"""

import faulthandler
import json
import logging
import os
import pickle
import signal
import socket
import sys
import time
from contextlib import closing, suppress
from functools import partial

from stageline.pipeline.stages import load_stage
from stageline.pipeline.worker.batching import BatchingWorker
from stageline.pipeline.worker.linux import die_with
from stageline.pipeline.worker.protocol import Descriptors, Ready, Report, WorkerInit
from stageline.pipeline.worker.reporter import Reporter
from stageline.pipeline.worker.worker import Worker, failure


def _work(init: WorkerInit, fds: Descriptors, reports: Reporter) -> None:
    if init.part.function or init.placement.provider:
        logging.basicConfig(format="%(message)s", handlers=[reports], level="INFO", force=True)
    started = time.monotonic()
    try:
        stage = load_stage(init.part, init.placement)
    except Exception as error:
        reports.send(failure(0, error, started))
        return
    with closing(stage):
        kind = BatchingWorker if init.topology.nodes[init.stage].batch else Worker
        worker = kind(init, fds, stage, reports)
        reports.send(Report(0, "done", detail=json.dumps(Ready.of(stage))))
        while worker.serve_one():
            pass


def _ignore(number: signal.Signals) -> None:
    """Ignore a signal in this process alone. What a stage starts would inherit SIG_IGN.

    It is blocked across a fork, or the child would swallow one that comes before its first line.
    """
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [number])
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [number])
    signal.signal(number, lambda *_: None)
    signal.siginterrupt(number, False)
    os.register_at_fork(after_in_child=lambda: signal.signal(number, signal.SIG_DFL))
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)


def main() -> None:
    die_with(int(sys.argv[1]))
    # A service manager signals every process of a service, but draining needs the workers.
    _ignore(signal.SIGTERM)
    _ignore(signal.SIGINT)
    logging.basicConfig(format="%(message)s")
    faulthandler.enable()  # a crash in a driver or a user's function says where it happened
    init, fds = pickle.load(sys.stdin.buffer)
    for fd in fds.every:
        os.set_inheritable(fd, False)
    with suppress(ConnectionError):  # the parent has hung up
        _work(init, fds, Reporter(socket.socket(fileno=fds.reports), init.birth))


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # nothing is left to release, and drivers are known to crash in exit handlers
