import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path

import pytest

from stageline.pipeline import ConfigError, Pipeline
from stageline.pipeline.core.hub import fetch
from stageline.pipeline.planner.devices import find_devices
from tests.support import models
from tests.support.in_process import InProcessOnly

found = cache(find_devices)

# Otherwise PoCL compiles each kernel once more at its first launch, to make it faster.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")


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


def pytest_configure(config):
    if config.getoption("--in-process"):
        config.pluginmanager.register(InProcessOnly())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not found("cuda").devices:
        pytest.skip("there is no NVIDIA GPU")
    if item.get_closest_marker("opencl") and not found("opencl").devices:
        missing(found("opencl").reason)
    if item.get_closest_marker("standin") and not compiles("_Float16 half;"):
        missing("the stand-in for CUDA needs a g++ that has _Float16: 12 on x86-64, 13 on Arm")


@pytest.fixture(autouse=True)
def own_measurements(tmp_path, monkeypatch):
    """Keeps the test's measurements out of the user's cache, and leaves the other caches shared."""
    shared = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    for name, folder in ("HF_HOME", "huggingface"), ("POCL_CACHE_DIR", "pocl/kcache"):
        monkeypatch.setenv(name, os.environ.get(name, str(shared / folder)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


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
def start():
    """Starts pipelines, and stops them when the test ends."""
    with ExitStack() as stack:

        def started(config):
            pipeline = Pipeline.from_config(config)
            stack.callback(pipeline.stop, timeout=0)
            return pipeline

        yield started


@pytest.fixture
def serve(tmp_path):
    from tests.support.serving import Server

    with ExitStack() as stack:

        def started(config, wait=True, **options):
            folder = Path(tempfile.mkdtemp(dir=tmp_path))
            server = stack.enter_context(closing(Server(folder, config, **options)))
            return server.ready() if wait else server

        yield started


@pytest.fixture
def serve_worker(tmp_path):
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
