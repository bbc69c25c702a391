import json
import os
import pty
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support import serving
from tests.support.models import lookup_config
from tests.support.serving import COMMAND, write_config


def test_help_has_examples_and_loads_nothing_heavy(stageline):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "serve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "stageline serve pipeline.yaml" in done.stdout and "typer" in loaded
    assert not loaded & {"numpy", "grpc", "onnx", "rich.console"}
    assert stageline("--version").stdout == f"stageline {version('stageline')}\n"


def test_a_shell_completes_commands():
    asking = {
        "_STAGELINE_COMPLETE": "complete_bash",
        "COMP_WORDS": "stageline p",
        "COMP_CWORD": "1",
    }
    done = subprocess.run(COMMAND, capture_output=True, text=True, env=os.environ | asking)
    assert done.stdout.split() == ["plan", "profile"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color(no_color):
    ours, theirs = pty.openpty()
    script = "from stageline.cli.terminal import err; err.print('warning', style='yellow')"
    environment = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run([sys.executable, "-c", script], stderr=theirs, env=environment, check=True)
    assert (b"\x1b[33m" in os.read(ours, 1000)) != bool(no_color)
    os.close(ours)
    os.close(theirs)


def test_json_logs_include_the_error_that_ends_the_server(tmp_path):
    config = write_config(tmp_path, lookup_config(tmp_path) | {"model": "absent.onnx"})
    done = serving.stageline("serve", config, "--log-json")
    entries = list(map(json.loads, done.stderr.splitlines()))
    assert [entry["level"] for entry in entries] == ["INFO", "ERROR"] and done.returncode == 2
    assert "absent.onnx" in entries[-1]["message"]


def test_a_missing_extra_gives_the_command_that_installs_it(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('No module named ray')")
    config = write_config(tmp_path, lookup_config(tmp_path) | {"cluster": {"ray": "auto"}})
    hidden = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run([*COMMAND, "verify", config], capture_output=True, text=True, env=hidden)
    assert done.returncode == 2 and "pip install '.[ray]'" in done.stderr


def test_the_schema_in_the_docs_is_current(stageline):
    kept = Path(__file__).parents[2] / "docs/pipeline.schema.json"
    assert stageline("schema").stdout == kept.read_text(), "run `make docs`"
