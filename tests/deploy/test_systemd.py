import re
import shlex
import socket
import subprocess
import sys

from stageline.pipeline.config.configure import configure
from tests.deploy.shipped import DEPLOY, check
from tests.support.models import lookup_config
from tests.support.serving import COMMAND, stageline, write_config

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


def test_each_unit_may_load_kernels_from_its_cache_and_never_gives_up():
    for unit in UNITS.iterdir():
        cache = f"/var/cache/{setting(unit, 'CacheDirectory')}"
        assert setting(unit, "Environment") == f"HOME={cache}"
        assert setting(unit, "ExecPaths") == cache
        assert setting(unit, "StartLimitIntervalSec") == "0"


def test_the_server_is_restarted_for_a_board_that_is_down_but_not_for_a_wrong_token(
    serve_worker, tmp_path
):
    def status(config, message):
        done = stageline("serve", write_config(tmp_path, config))
        assert message in done.stderr
        return done.returncode

    worker, final = serve_worker(), int(setting("stageline.service", "RestartPreventExitStatus"))
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        config = worker.hosting(lookup_config(tmp_path), 1, f"127.0.0.1:{down.getsockname()[1]}")
        assert status(config, "cannot be reached") == 1 != final
    (tmp_path / "token").write_text("another")
    assert status(worker.hosting(lookup_config(tmp_path), 1), "refuses the token") == final


def test_the_workers_command_starts_with_its_credential_and_stops_cleanly(tmp_path):
    unit = "stageline-worker.service"
    (tmp_path / setting(unit, "LoadCredential").partition(":")[0]).write_text("secret")
    command = setting(unit, "ExecStart").replace("${CREDENTIALS_DIRECTORY}", str(tmp_path))
    _, *arguments = shlex.split(command)
    arguments[arguments.index("--listen") + 1] = "127.0.0.1:0"
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as worker:
        try:
            assert worker.stdout.readline().startswith("ready grpc=")
        finally:
            worker.terminate()
    assert worker.returncode == 0
