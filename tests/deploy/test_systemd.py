import re
import shlex
import subprocess
import sys

from stageline.pipeline.configure import configure
from tests.deploy.shipped import DEPLOY, check
from tests.serving import COMMAND

UNITS = DEPLOY / "systemd"


def setting(unit, key):
    return re.search(f"^{key}=(.*)", (UNITS / unit).read_text(), re.MULTILINE)[1]


def test_systemd_accepts_the_units(tmp_path):
    for unit in UNITS.iterdir():  # it insists on a program that exists
        text = unit.read_text().replace("/opt/stageline/bin/stageline", sys.executable)
        (tmp_path / unit.name).write_text(text)
    shown = check("systemd-analyze", "verify", *tmp_path.glob("*.service"))
    assert "stageline" not in shown  # an unknown key or a bad value is only a warning


def test_systemd_waits_for_the_drain():
    drain = configure(DEPLOY / "pipeline.yaml").shutdown.drain_timeout
    assert int(setting("stageline.service", "TimeoutStopSec")) > drain


def test_the_workers_command_starts_with_its_credential_and_stops_cleanly(tmp_path):
    unit = "stageline-worker.service"
    (tmp_path / setting(unit, "LoadCredential").partition(":")[0]).write_text("secret")
    _, *arguments = shlex.split(setting(unit, "ExecStart").replace("%d", str(tmp_path)))
    arguments[arguments.index("--listen") + 1] = "127.0.0.1:0"
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as worker:
        try:
            assert worker.stdout.readline().startswith("ready grpc=")
        finally:
            worker.terminate()
    assert worker.returncode == 0
