"""The files in deploy/, and the programs that check them."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import yaml

from tests.conftest import missing

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def program(name):
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    return shutil.which(name, path=folders) or missing(f"{name} is not installed")


def check(name, *arguments, **options):
    command = [program(name), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def read(name):
    return yaml.safe_load((DEPLOY / name).read_text())
