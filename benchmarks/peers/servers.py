"""Starts the peers and the echo. Each gives its address once it is listening."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from benchmarks.peers import venvs
from benchmarks.peers.venvs import PROGRAMS

ports = count(9000)  # the namespace is ours alone


@contextmanager
def echo() -> Iterator[str]:
    port = next(ports)
    with listening([sys.executable, PROGRAMS / "echo.py", f"127.0.0.1:{port}"], port) as address:
        yield address


@contextmanager
def mosec(specs: list[dict], batch: int) -> Iterator[str]:
    port = next(ports)
    flags = f"--address 127.0.0.1 --port {port} --timeout 60000 --log-level error".split()
    command = [venvs.python("mosec"), PROGRAMS / "on_mosec.py", *flags]
    with listening(command, port, STAGES=json.dumps(specs), BATCH=str(batch)) as address:
        yield address


@contextmanager
def triton(specs: list[dict], batch: int) -> Iterator[str]:
    port, packages = next(ports), venvs.packages("triton")
    home, version = packages / "pytriton/tritonserver", sysconfig.get_python_version()
    stub = home / f"python_backend_stubs/{version}/triton_python_backend_stub"
    if not (placed := home / "backends/python" / stub.name).exists():
        shutil.copy(stub, placed)
    with tempfile.TemporaryDirectory() as models:
        _write_ensemble(Path(models), specs, batch)
        command = [
            home / "bin/tritonserver",
            *(f"--model-repository={models}", f"--backend-directory={home}/backends"),
            *("--grpc-address=127.0.0.1", f"--grpc-port={port}"),
            *("--allow-http=false", "--allow-metrics=false", "--exit-timeout-secs=1"),
            "--backend-config=python,shm-default-byte-size=33554432",
        ]
        paths = {
            "PATH": f"{venvs.python('triton').parent}:{os.defpath}",  # where it finds its venv
            "LD_LIBRARY_PATH": f"{home}/lib:{sysconfig.get_config_var('LIBDIR')}",
        }
        with listening(command, port, **paths) as address:
            yield address


def _write_ensemble(folder: Path, specs: list[dict], batch: int) -> None:
    """With `batch`, a tensor's first axis counts as rows, and waiting requests go together."""

    def write(name: str, inputs: dict, outputs: dict, **keys: object) -> Path:
        ends = {
            end: [
                {"name": n, "data_type": "TYPE_FP32", "dims": shape[batch > 1 :]}
                for n, shape in own.items()
            ]
            for end, own in (("input", inputs), ("output", outputs))
        }
        rows = batch * next(iter(inputs.values()))[0] if batch > 1 else 0
        config = model_config_pb2.ModelConfig(name=name, max_batch_size=rows, **ends, **keys)
        (version := folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(text_format.MessageToString(config))
        return version

    steps = []
    for i, spec in enumerate(specs):
        version = write(
            f"stage{i}",
            spec["inputs"],
            spec["outputs"],
            backend="python",
            instance_group=[{"kind": "KIND_CPU"}],
            dynamic_batching={} if batch > 1 else None,
            parameters={"stage": {"string_value": json.dumps(spec)}},
        )
        shutil.copy(PROGRAMS / "on_triton.py", version / "model.py")
        shutil.copy(PROGRAMS / "stage.py", version)
        maps = {f"{end}_map": {n: n for n in spec[f"{end}s"]} for end in ("input", "output")}
        steps.append({"model_name": f"stage{i}", "model_version": 1, **maps})
    ends = specs[0]["inputs"], specs[-1]["outputs"]
    write("model", *ends, platform="ensemble", ensemble_scheduling={"step": steps})


@contextmanager
def listening(
    command: list, port: int, host: str = "127.0.0.1", **environment: str
) -> Iterator[str]:
    environment = os.environ | environment | {"OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as log:
        options = {"stdout": log, "stderr": log, "env": environment, "start_new_session": True}
        process, deadline = subprocess.Popen(command, **options), time.monotonic() + 120
        try:
            while not _accepts(host, port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command[:2]} did not start:\n{log.read()}")
                time.sleep(0.1)
            yield f"{host}:{port}"
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _accepts(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
