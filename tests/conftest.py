import gc
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path

import pytest

from stageline.pipeline import ConfigError, Pipeline
from stageline.pipeline.core.backends import BACKENDS
from stageline.pipeline.core.hub import fetch
from stageline.pipeline.planner.devices import find_devices
from stageline.pipeline.tools.overheads import measure_overheads
from tests.support import models
from tests.support.forking import Forking
from tests.support.in_process import InProcessOnly

# Each test has its own XDG_CACHE_HOME, which downloads and PoCL's binaries should not follow.
_CACHES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
os.environ.setdefault("HF_HOME", str(_CACHES / "huggingface"))
os.environ.setdefault("POCL_CACHE_DIR", str(_CACHES / "pocl/kcache"))

# Otherwise PoCL compiles each kernel once more at its first launch, to make it faster.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")

# Otherwise each interpreter spends a tenth of a second on threads that spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

_surveys = {}
_overheads = cache(measure_overheads)


def found(kind):
    """The devices. A survey of GPUs takes a process, so each is made once for its environment."""
    if not BACKENDS[kind].is_gpu:
        return find_devices(kind)
    environment = {**os.environ, "PYTEST_CURRENT_TEST": "", "XDG_CACHE_HOME": ""}
    if (key := (kind, frozenset(environment.items()), *sys.path)) not in _surveys:
        _surveys[key] = find_devices(kind)
    return _surveys[key]


def missing(reason):
    """CI installs everything but a GPU, so there a skip would hide a broken set-up."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@cache
def compiles(text):
    """Whether there is a g++, and it has the headers and the types that `text` uses."""
    if not shutil.which("g++"):
        return False
    command = ["g++", "-fsyntax-only", "-x", "c++", "-"]
    return not subprocess.run(command, input=text, text=True, capture_output=True).returncode


def pytest_addoption(parser):
    parser.addoption("--in-process", action="store_true", help="skip tests that start a process")
    parser.addoption("--fresh", action="store_true", help="start each process as users do, slowly")


def pytest_configure(config):
    if config.getoption("--in-process"):
        config.pluginmanager.register(InProcessOnly())
    elif not config.getoption("--fresh"):
        config.pluginmanager.register(Forking())
    config.addinivalue_line("markers", "fresh: its processes are new interpreters, and not forks")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all the libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not found("cuda").devices:
        pytest.skip("there is no NVIDIA GPU")
    if item.get_closest_marker("opencl") and not found("opencl").devices:
        missing(found("opencl").reason)
    if item.get_closest_marker("standin") and not compiles("_Float16 half;"):
        missing("the stand-in for CUDA needs a g++ that has _Float16: 12 on x86-64, 13 on Arm")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Keeps the test's measurements, tunings and kernels from the user and from other tests."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def shared_cache(own_cache, tmp_path_factory, monkeypatch):
    """One cache for all tests of this run that ask for it, since tuning a real model is slow."""
    base = tmp_path_factory.getbasetemp()
    run = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    monkeypatch.setenv("XDG_CACHE_HOME", str(run / "cache"))


@pytest.fixture
def unoptimized(monkeypatch):
    """Halves PoCL's time for a kernel. The catalogue and the real models keep its optimizer."""
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")


@pytest.fixture
def hub(request):
    if request.config.getoption("--in-process"):
        pytest.skip("it may download a model")

    def download(name):
        try:
            return fetch(name)
        except ConfigError as error:
            missing(str(error))

    return download


@pytest.fixture
def model(tmp_path):
    return partial(models.write, tmp_path / "model.onnx")


@pytest.fixture
def start(monkeypatch):
    """Starts pipelines, and stops them when the test ends."""
    monkeypatch.setattr("stageline.pipeline.planner.devices.find_devices", found)
    with ExitStack() as stack:

        def started(config):
            pipeline = Pipeline.from_config(config)
            stack.callback(pipeline.stop, timeout=0)
            return pipeline

        yield started


@pytest.fixture
def short_trials(monkeypatch):
    """`plan` measures the machine once for all tests, and each layout only briefly."""
    monkeypatch.setattr("stageline.pipeline.tools.candidates.measure_overheads", _overheads)
    monkeypatch.setattr("stageline.pipeline.tools.trial._SECONDS", 0.1)
    monkeypatch.setattr("stageline.pipeline.tools.trial._MAX_ROUNDS", 3)
    monkeypatch.setattr("stageline.cli.plan._PROFILE_SECONDS", 0.2)


@pytest.fixture
def command(short_trials, capfd, monkeypatch):
    """Runs `stageline` in this process."""
    from stageline.cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["stageline", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(sys.argv, ended.value.code, *capfd.readouterr())

    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    level = (log := logging.getLogger("stageline")).level
    yield run
    log.setLevel(level)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def serve(tmp_path):
    """Starts `stageline serve` processes, and ends them with the test."""
    from tests.support.serving import Server

    with ExitStack() as stack:

        def started(config, wait=True, **options):
            folder = Path(tempfile.mkdtemp(dir=tmp_path))
            server = stack.enter_context(closing(Server(folder, config, **options)))
            return server.ready() if wait else server

        yield started


@pytest.fixture
def serve_worker(tmp_path):
    """Starts `stageline worker` processes, and ends them with the test."""
    from tests.support.serving import COMMAND, WorkerServer, with_limit

    with ExitStack() as stack:

        def started(*flags, limit=None):
            command = with_limit(*limit) if limit else COMMAND
            return stack.enter_context(closing(WorkerServer(tmp_path, *flags, command=command)))

        yield started


@pytest.fixture(params=["local", "grpc"])
def connect(request, start, serve):
    """Gives a Pipeline or a Client, which have to behave alike."""
    return start if request.param == "local" else lambda config: serve(config).client()
