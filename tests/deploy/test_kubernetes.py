"""The manifests, and the pipelines in their ConfigMaps."""

import pytest
import yaml

from stageline.pipeline.config.configure import configure
from tests.deploy.shipped import DEPLOY, check
from tests.support import models
from tests.support.observe import eventually
from tests.support.serving import serving


def resources(name):
    text = (DEPLOY / "kubernetes" / name).read_text()
    return {resource["kind"]: resource for resource in yaml.safe_load_all(text)}


def embedded(manifest):
    return configure(yaml.safe_load(manifest["ConfigMap"]["data"]["pipeline.yaml"]))


PLAIN, RAY = resources("stageline.yaml"), resources("ray.yaml")
CLUSTER = RAY["RayCluster"]["spec"]
RAY_PODS = [group["template"] for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])]
SERVERS = [(PLAIN, PLAIN["Deployment"]["spec"]["template"]), (RAY, RAY_PODS[-1])]

each_server = pytest.mark.parametrize(("manifest", "pod"), SERVERS, ids=["plain", "ray"])


def test_the_manifests_follow_the_schemas_of_kubernetes():
    # It has no schema for a RayCluster, so that one's pods are checked alone.
    pods = [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "ray"}, "template": pod}
        for pod in RAY_PODS
    ]
    known = [*PLAIN.values(), RAY["ConfigMap"], RAY["Service"], RAY["NetworkPolicy"], *pods]
    shown = check("kubernetes-validate", "--strict", "-", input=yaml.safe_dump_all(known))
    assert shown.count("passed") == len(known), shown  # an unknown kind is only a warning


def test_the_shipped_configurations_are_valid():
    configs = configure(DEPLOY / "pipeline.yaml"), embedded(PLAIN), embedded(RAY)
    assert [len(config.line) for config in configs] == [2, 2, 2]


@each_server
def test_the_grace_period_outlasts_the_drain(manifest, pod):
    (container,) = pod["spec"]["containers"]
    hook = container.get("lifecycle", {}).get("preStop")
    pause = int(hook["exec"]["command"][1]) if hook else 0
    drain = embedded(manifest).shutdown.drain_timeout
    assert pod["spec"]["terminationGracePeriodSeconds"] > pause + drain


@each_server
def test_the_service_and_the_probes_reach_the_server(manifest, pod):
    (container,) = pod["spec"]["containers"]
    service, listen = manifest["Service"]["spec"], embedded(manifest).server.listen
    assert service["selector"].items() <= pod["metadata"]["labels"].items()
    named = {port["name"]: port["containerPort"] for port in container["ports"]}
    probed = {container[key]["grpc"]["port"] for key in container if key.endswith("Probe")}
    assert {named[service["ports"][0]["targetPort"]]} == probed == {listen.port}
    assert not listen.is_local and embedded(manifest).server.token_file


def test_only_the_servers_ports_are_open_beyond_the_ray_cluster():
    policy, server = RAY["NetworkPolicy"]["spec"], embedded(RAY).server
    own = {"matchLabels": {"ray.io/cluster": RAY["RayCluster"]["metadata"]["name"]}}
    ports = [{"port": server.listen.port}, {"port": server.metrics.port}]
    assert policy["podSelector"] == own
    assert policy["ingress"] == [{"from": [{"podSelector": own}]}, {"ports": ports}]


def test_the_probes_need_no_token_and_only_readiness_fails_in_a_drain(serve, tmp_path):
    def probes(pod):
        (container,) = pod["spec"]["containers"]
        kinds = "startupProbe", "livenessProbe", "readinessProbe"
        return [serving(server.address, container[kind]["grpc"]["service"]) for kind in kinds]

    (tmp_path / "token").write_text("secret")
    server = serve(models.lookup_config(tmp_path, server={"token_file": str(tmp_path / "token")}))
    assert [probes(pod) for _, pod in SERVERS] == [[True, True, True]] * 2

    client = server.client(token="secret")
    client.set_input("i", [1])
    client.run()  # the unread result keeps the drain going
    server.process.terminate()
    eventually(lambda: server.probe("/ready") == 503)
    assert [probes(pod) for _, pod in SERVERS] == [[True, True, False]] * 2
    client.get_output()
    assert server.process.wait(30) == 0
