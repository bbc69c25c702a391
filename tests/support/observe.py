"""Watching processes and metrics from outside."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families


def eventually(condition, timeout=30):
    """For changes in other processes, which send no event. Returns the condition's value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.01)
    return value


def pids(calls):
    return [pid for stage in calls.describe()["stages"] for pid in stage["pids"]]


def state(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    return None


def alive(pid):
    return state(pid) not in (None, "Z")


def children(pid):
    found = set()
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            found.update(map(int, (task / "children").read_text().split()))
    return found


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def paused(pid):
    """A stage that is as slow as the test needs it to be."""
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: state(pid) == "T")
    try:
        yield
    finally:
        if state(pid) == "T":
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def metric(text, name, **labels):
    """The sum of the samples that have these labels."""
    values = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"stageline_{name}" and labels.items() <= sample.labels.items()
    ]
    assert values, f"no sample of {name} has {labels}"
    return sum(values)


def counted(source, status):
    """The requests of a pipeline, a client or a server that have ended in that way."""
    return metric(source.metrics(), "requests_total", status=status)


def runs(source, stage):
    return metric(source.metrics(), "stage_runs_total", stage=stage)


def settled(pipeline):
    """Whether nothing is under way or waits. The dispatcher first does what it has been sent."""
    engine = pipeline._engine
    engine._dispatcher.call(lambda: None)
    return engine._rollout.current.router.scheduler.idle and not engine.busy


def isolated():
    """The start of a command that runs in a network namespace with no way in or out."""
    command = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    return command


def with_only_loopback():
    if not (ip := shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")):
        pytest.skip("ip is not installed")
    return [*isolated(), "sh", "-c", '"$0" link set lo up && exec "$@"', ip]


def run_tests(path, *wrapper):
    """Those of one file, in a process of their own."""
    command = [*wrapper, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def descriptors(pid):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))
