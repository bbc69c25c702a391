import os
import signal
from contextlib import closing

import pytest

from stageline.pipeline.worker.machine import Machine
from stageline.pipeline.worker.process import WorkerProcess
from stageline.pipeline.worker.protocol import Ready
from tests.support.models import lookup_config
from tests.support.observe import eventually


@pytest.fixture
def worker(start, tmp_path):
    """A second worker for a pipeline's first stage, on slots of its own."""
    replica = start(lookup_config(tmp_path))._engine._rollout.current.supervisor.stages[0][0]
    init = replica.worker._init
    with (
        closing(Machine(init.topology, 0, 1)) as machine,
        closing(WorkerProcess(init, machine)) as process,
    ):
        yield process


def test_a_worker_that_has_died_keeps_its_cause_when_it_is_killed_too(worker):
    os.kill(Ready.read(worker.next_report()).pid, signal.SIGHUP)
    eventually(lambda: worker.receive() or worker.silent.is_set())
    worker.kill("it is not needed")
    assert "SIGHUP" in worker.finish().error


def test_a_live_worker_that_is_killed_has_the_first_cause_given(worker):
    assert not worker.next_report().error
    worker.kill("it hung")
    worker.kill("it is not needed")
    assert worker.finish().error == "it hung"
