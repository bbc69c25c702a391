"""The images and the Compose file, as far as they can be checked without a container engine."""

import os
import subprocess
import sys
import tomllib

from stageline.pipeline.config.configure import configure
from tests.deploy.shipped import DEPLOY, ROOT, check, read
from tests.support.models import lookup_config

COMPOSE = read("compose.yaml")
SERVICES = COMPOSE["services"]


def test_hadolint_accepts_the_dockerfiles():
    check("hadolint", *(DEPLOY / f"docker/{name}.Dockerfile" for name in ("cpu", "cuda", "ray")))


def test_the_build_context_holds_what_the_package_is_built_from():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, folders = settings["project"], settings["tool"]["setuptools"]["package-dir"]
    needed = {"pyproject.toml", project["readme"], *project["license-files"], *folders.values()}
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert {line[1:] for line in lines if line.startswith("!")} == needed


def test_the_compose_file_follows_its_schema_and_mounts_files_that_exist():
    check("check-jsonschema", "--builtin-schema", "vendor.compose-spec", DEPLOY / "compose.yaml")
    build = SERVICES["stageline"]["build"]
    assert (DEPLOY / build["context"] / build["dockerfile"]).is_file()
    for service in SERVICES.values():
        for source in (volume.partition(":")[0] for volume in service["volumes"]):
            is_path = source.startswith(".")
            assert (DEPLOY / source).exists() if is_path else source in COMPOSE["volumes"]


def test_compose_publishes_ports_on_loopback_only():
    hosts = {port.partition(":")[0] for service in SERVICES.values() for port in service["ports"]}
    assert hosts == {"127.0.0.1"}


def test_compose_gives_the_server_its_secret_as_the_token():
    (secret,) = SERVICES["stageline"]["secrets"]
    assert secret in COMPOSE["secrets"]
    assert f"--token-file /run/secrets/{secret}" in SERVICES["stageline"]["command"]


def test_the_health_check_of_compose_passes_by_a_proxy(serve, tmp_path):
    def status(path):
        script = probe.replace("127.0.0.1:9464", address).replace("/ready", path)
        proxied = os.environ | {"http_proxy": f"http://{server.address}", "no_proxy": ""}
        return subprocess.run([sys.executable, "-c", script], env=proxied).returncode

    server = serve(lookup_config(tmp_path))
    probe, address = (
        SERVICES["stageline"]["healthcheck"]["test"][-1],
        server.metrics_url.split("/")[2],
    )
    assert (status("/ready"), status("/absent")) == (0, 1)


def test_compose_waits_for_the_drain():
    grace = int(SERVICES["stageline"]["stop_grace_period"].removesuffix("s"))
    assert grace > configure(DEPLOY / "pipeline.yaml").shutdown.drain_timeout
