"""The dashboard and the alerts, against a real Prometheus."""

import json
import math
import re
import subprocess
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from stageline.client import StageError
from tests.deploy.shipped import DEPLOY, check, program, read
from tests.support import decoders, models
from tests.support.observe import eventually

UNIT_TESTS = Path(__file__).with_name("alerts.yml")
(GROUP,) = read("prometheus/alerts.yml")["groups"]
PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]


@contextmanager
def prometheus(folder, *targets):
    """Runs the shipped configuration, but faster. Gives a function that answers queries."""
    config = read("prometheus/prometheus.yml")
    config["global"]["scrape_interval"] = "250ms"
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": list(targets)}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = [
        program("prometheus"),
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]

    def query(expression, **options):
        fields = urllib.parse.urlencode({"query": expression, **options})
        url = f"http://{address}/api/v1/query?{fields}"
        with urllib.request.urlopen(url, timeout=10) as response:
            found = json.load(response)["data"]["result"]
        return {tuple(each["metric"].values()): float(each["value"][1]) for each in found}

    log = folder / "prometheus.log"
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, stderr=file) as process:
        try:
            eventually(lambda: "Server is ready" in log.read_text() or process.poll())
            assert process.poll() is None, log.read_text()
            address = re.search(r'"Listening on" .*address=(\S+)', log.read_text())[1]
            yield query
        finally:
            process.kill()


def test_promtool_accepts_the_configuration_and_its_rules():
    shown = check("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    assert f"{len(GROUP['rules'])} rules found" in shown


def test_each_alert_fires_in_trouble_and_only_then():
    check("promtool", "test", "rules", UNIT_TESTS)
    tested = set(re.findall(r"alertname: (\w+)", UNIT_TESTS.read_text()))
    assert tested == {rule["alert"] for rule in GROUP["rules"]}


def test_the_dashboard_and_the_alerts_find_their_data_in_loaded_servers(serve, tmp_path):
    model = str(decoders.write_decoder(tmp_path / "decoder", layers=1))
    talker = serve({"model": model, "generate": {}, "stages": [{"name": "only"}]}, wait=False)
    server = serve(models.tricky_config(tmp_path, pace=0.02))
    targets = [urllib.parse.urlsplit(each.metrics_url).netloc for each in (server, talker.ready())]
    with prometheus(tmp_path, *targets) as query:
        # A rate needs a sample from before.
        eventually(lambda: len(query("stageline_requests_in_flight")) == 2)
        list(talker.client().generate("Hello", max_tokens=20))
        client = server.client()
        (tmp_path / "crash-once").touch()
        with pytest.raises(StageError):
            client.infer({"x": [models.ERROR, 1]})
        list(client.stream([{"x": [1, 2]}] * 20))

        def when(series, value):
            """On a busy machine a scrape can time out, which hides every series until the next."""
            last = f"max_over_time((timestamp({series}) and {series} == {value})[1m:50ms])"
            eventually(lambda: query(last))
            return max(query(last).values())

        moment = when('stageline_requests_total{status="ok"}', 20)
        answered = when('stageline_tokens_total{kind="generated"}', 20)

        shown = {}
        for panel in PANELS:
            of_answers = re.search("token|sequences|state", panel["targets"][0]["expr"])
            target, time = (targets[1], answered) if of_answers else (targets[0], moment)
            for each in panel["targets"]:
                expression = each["expr"].replace("$instance", target)
                expression = expression.replace("$pipeline", "model" if of_answers else "a")
                values = query(expression.replace("$__rate_interval", "1m"), time=time)
                assert values and all(map(math.isfinite, values.values())), (expression, values)
                shown[panel["title"], each["legendFormat"]] = values

        for rule in GROUP["rules"]:
            for selector in re.findall(r"\b(?:up|stageline_\w+)(?:{.*?})?", rule["expr"]):
                assert query(selector, time=moment), selector

    shares = shown["Bottleneck", "{{stage}}"]
    assert max(shares, key=shares.get) == ("tricky",)
    assert sum(shares.values()) == pytest.approx(1)
    assert shown["Compute time", "{{stage}} p50"]["tricky",] > 0.018
    rates = shown["Requests", "{{status}}"]
    assert rates["ok",] > rates["error",] > rates["rejected",] == 0
    replayed = shown["Replay share", "{{stage}}"]
    assert replayed["before",] > 0.9 and replayed["tricky",] == 0
    restarts = shown["Restarts and workers", "{{stage}} restarts"]
    assert restarts == {("before",): 0, ("tricky",): 1, ("after",): 0}
    tokens = shown["Tokens a second", "{{kind}}"]
    assert tokens["generated",] / tokens["prompt",] == pytest.approx(20 / len("Hello"))
    assert shown["Time to the first token", "p50"][()] > 0
    assert shown["Time between tokens", "p50"][()] > 0
    assert list(shown["State", "{{stage}}"]) == [("only",)]
    check("promtool", "check", "metrics", input=server.metrics())
