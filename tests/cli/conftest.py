import logging
import signal
import sys
from functools import cache
from subprocess import CompletedProcess

import pytest

from stageline.cli import plan
from stageline.cli.main import main
from stageline.pipeline.planner import devices
from stageline.pipeline.tools import candidates, overheads, trial

measure_overheads_once = cache(overheads.measure_overheads)
find_devices_once = cache(devices.find_devices)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """The machine is measured once for all tests, and trials are short."""
    monkeypatch.setattr(devices, "find_devices", find_devices_once)
    monkeypatch.setattr(candidates, "measure_overheads", measure_overheads_once)
    monkeypatch.setattr(trial, "_SECONDS", 0.1)
    monkeypatch.setattr(trial, "_MAX_ROUNDS", 3)
    monkeypatch.setattr(plan, "_PROFILE_SECONDS", 0.2)


@pytest.fixture
def stageline(capfd, monkeypatch):
    """The command, in this process: most of a short command's time goes into its imports."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["stageline", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return CompletedProcess(sys.argv, ended.value.code, *capfd.readouterr())

    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    level = (log := logging.getLogger("stageline")).level
    yield run
    log.setLevel(level)
    for number, handler in handlers.items():
        signal.signal(number, handler)
