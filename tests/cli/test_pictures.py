"""The trace and the page of `profile`."""

import json
import os
import re
import shutil
import subprocess
from collections import defaultdict
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest

from stageline.cli.diagram import Diagram
from stageline.cli.page import render_page
from stageline.pipeline.config.configure import configure
from stageline.pipeline.core.plan import Device, Host, Part, Placement, Plan, StagePlan
from stageline.pipeline.runtime.request import Run
from stageline.pipeline.tools import timeline
from stageline.pipeline.tools.advice import advise
from stageline.pipeline.tools.profile import NodeTime, Profile, take_profile
from stageline.pipeline.tools.timeline import Slice, lay_out, recorded_runs
from stageline.pipeline.tools.workload import Requests
from stageline.pipeline.worker.protocol import Report
from tests.conftest import missing
from tests.support import serving
from tests.support.models import floats, lookup_config, parse
from tests.support.serving import WorkerServer, write_config

STAGE = "</title></svg><script>alert(1)</script>"
NODE = "<img src=x onerror=alert(2)>{{ 7 * 7 }}"
TENSOR = "\"'><iframe></iframe>&amp;`"

SLOW = """
import time

def slow(y, x):
    time.sleep(0.01)
    return {"z": y + x}
"""


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    """The folder of one run with batches, replicas, and stages that are remote and in Python."""
    folder = tmp_path_factory.mktemp("pictures")
    model = parse("g (float[N,64] x) => (y) { a = MatMul(x, w) y = Neg(a) }", w=floats(64, 64))
    product, negation = model.graph.node
    product.name, product.output[0], negation.input[0] = NODE, TENSOR, TENSOR
    onnx.save(model, folder / "model.onnx")
    (folder / "slow.py").write_text(SLOW)
    np.savez(folder / "sample.npz", x=floats(2, 64))
    stages = [
        {"name": STAGE, "until": TENSOR},
        {"name": "far"},
        {"name": "slow", "python": "slow.py:slow", "replicas": 2},
    ]
    config = {"model": "model.onnx", "sample": "sample.npz", "stages": stages}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        worker = WorkerServer(folder)
        try:
            file = write_config(folder, worker.hosting(config | {"batching": {"max_size": 6}}, 1))
            flags = "--trace", folder / "trace.json", "--html", folder / "page.html", "--json"
            done = serving.stageline("profile", file, "--seconds", 0.3, *flags)
        finally:
            worker.close()
    assert done.returncode == 0 and json.loads(done.stdout)["bottleneck"], done.stderr
    return folder


def events(folder, phases):
    everything = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [event for event in everything if event["ph"] in phases]


def test_each_worker_has_a_named_track_on_which_runs_do_not_overlap(profiled):
    threads = [event for event in events(profiled, "M") if event["name"] == "thread_name"]
    first, far, *slow = (event["args"]["name"] for event in threads)
    assert (first, slow) == (f"{STAGE} (cpu)", ["slow #0 (cpu)", "slow #1 (cpu)"])
    assert far.startswith("far (cpu at 127.0.0.1:")
    for thread in threads:
        runs = [event for event in events(profiled, "X") if event["tid"] == thread["tid"]]
        assert runs and all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(runs))
    assert min(run["dur"] for run in runs) >= 10_000


def test_a_flow_follows_each_request_through_the_stages(profiled):
    runs, flows = events(profiled, "X"), defaultdict(list)
    for step in events(profiled, "stf"):
        (run,) = (
            run
            for run in runs
            if run["tid"] == step["tid"] and run["ts"] <= step["ts"] < run["ts"] + run["dur"]
        )
        flows[step["id"]].append((step["ph"], run))
    tracks, followed = sorted({run["tid"] for run in runs}), []
    for flow in flows.values():
        phases, (a, b, c) = zip(*flow, strict=True)
        assert phases == tuple("stf") and a["name"] == b["name"] == c["name"]
        assert [a["tid"], b["tid"]] == tracks[:2] and c["tid"] in tracks[2:]
        assert a["ts"] + a["dur"] <= b["ts"] and b["ts"] + b["dur"] <= c["ts"]
        ids = a["name"].split()[1].split("-")
        followed += range(int(ids[0]), int(ids[-1]) + 1)
    assert 3 * len(flows) == len(runs) and len(flows) < len(followed)
    assert sorted(followed) == list(range(min(followed), max(followed) + 1))


class Page(HTMLParser):
    """A page's elements, and the text of each of its sections."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text, self._section = set(), set(), defaultdict(str), None
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))
        self._section = dict(attributes).get("id", self._section)

    def handle_data(self, data):
        self.text[self._section] += "".join(f"{word} " for word in data.split())


def test_a_browser_shows_every_name_as_text(profiled, tmp_path):
    if not (chromium := shutil.which("chromium")):
        missing("the page is checked in chromium")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--dump-dom",
    ] + ["--no-sandbox"] * (os.geteuid() == 0)
    command = [chromium, *flags, f"--user-data-dir={tmp_path}", (profiled / "page.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=60).stdout)
    assert "rect" in page.tags and not page.tags & {"script", "img", "iframe", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert all(STAGE in page.text[section] for section in ("stages", "timeline", "phases"))
    assert f"{NODE} MatMul {STAGE}" in page.text["nodes"]
    assert f"{STAGE} far {TENSOR} float32[2, 64] 512B" in page.text["links"]
    assert "inputs slow x float32[2, 64] 512B" in page.text["links"]
    assert "512B x" in page.text["stages"]


def test_micro_batches_are_followed_apart_and_the_record_is_bounded(start, tmp_path, monkeypatch):
    pipeline = start(lookup_config(tmp_path, batching={"max_size": 2}))
    with recorded_runs(pipeline._engine) as runs:
        pipeline.infer({"i": [1, 2, 3, 4, 5]})
    slices = lay_out(runs)
    assert sorted((each.batch, each.stage) for each in slices) == list(np.ndindex(3, 2))
    assert {each.title for each in slices} == {"request 1"}
    monkeypatch.setattr(timeline, "MAX_RUNS", 9)
    with recorded_runs(pipeline._engine) as runs:
        assert len(list(pipeline.stream([{"i": [1, 2]}] * 20))) == 20
    assert len(runs) == 9


def test_a_run_dated_before_the_end_of_the_last_one_begins_there():
    runs = [Run(0, 0, Report(n, "replay", at, 3, 1), n, n, 0) for n, at in enumerate((10, 12, 20))]
    assert [(each.start, each.end) for each in lay_out(runs)] == [(0, 4), (4, 6), (10, 14)]


def test_links_that_pass_the_same_stage_get_different_lanes():
    arrows = Diagram([[], [0], [0, 1]], [(-1, 0), (-1, 3), (-1, 1), (1, 3), (0, 2)]).arrows
    lanes = {link: arrow.label.top for link, arrow in arrows.items() if arrow.is_detour}
    assert len(lanes) == 4 and lanes[-1, 1] == lanes[1, 3] < lanes[0, 2] < lanes[-1, 3]


@pytest.mark.parametrize("seed", range(20))
def test_boxes_do_not_overlap_and_each_arrow_leads_right_to_its_own(seed):
    random = np.random.default_rng(seed)
    sources = [np.flatnonzero(random.random(i) < 0.3).tolist() for i in range(8)]
    links = [(each, i) for i, own in enumerate(sources) for each in own or [-1]] + [(3, 8), (7, 8)]
    diagram = Diagram(sources, links)
    for a, b in combinations(diagram.boxes.values(), 2):
        assert a.left != b.left or abs(a.top - b.top) > a.height
    assert all(0 <= box.top <= diagram.height - box.height for box in diagram.boxes.values())
    for (source, target), arrow in diagram.arrows.items():
        box, (x, y) = diagram.boxes[target], arrow.tip
        assert diagram.boxes[source].right < x == box.left and box.top < y < box.top + box.height


def test_profile_draws_branches_side_by_side(stageline, model, tmp_path):
    body = "s = Neg(x) a = MatMul(s, w) b = MatMul(s, v) y = Add(a, b)"
    path = model(f"g (float[64,512] x) => (y) {{ {body} }}", w=floats(512, 512), v=floats(512, 512))
    stages = [{"name": name, "until": name} for name in "sab"] + [{"name": "y"}]
    config = write_config(tmp_path, {"model": str(path), "stages": stages})
    page, trace = tmp_path / "page.html", tmp_path / "trace.json"
    done = stageline("profile", config, "--seconds", 0.1, "--html", page, "--trace", trace)
    lines = [line for line in done.stdout.splitlines() if "▇" in line]
    s, a, b, y = ((line.index("▇"), line.rindex("▇") + 1) for line in lines)
    assert s[1] == a[0] == b[0] and max(a[1], b[1]) == y[0] and "a, b" in lines[-1]
    boxes = re.findall(r'class="stage[^>]*left: ([\d.]+)%; top: ([\d.]+)px', page.read_text())
    s, a, b, y = np.array(boxes, float)
    assert s[0] < a[0] == b[0] < y[0] and a[1] < s[1] == y[1] < b[1]
    assert "Move the cut" not in page.read_text()
    flows = defaultdict(list)
    for step in events(tmp_path, "stf"):
        flows[step["id"]].append("saby"[step["tid"] - 2])
    assert {edge for flow in flows.values() for edge in pairwise(flow)} == {
        *zip("ssab", "abyy", strict=True)
    }


def test_a_stages_own_batches_are_not_taken_for_its_requests(start, tmp_path):
    (tmp_path / "f.py").write_text(
        "import time\n"
        "def each(x): return time.sleep(0.012) or {'y': x}\n"
        "def joined(y): return time.sleep(0.024) or {'z': y}"
    )
    batching = {"max_size": 8, "max_wait": "300ms"}
    stages = [{"python": "f.py:each"}, {"python": "f.py:joined", "batching": batching}]
    config = configure(write_config(tmp_path, {"sample": {"x": [1.0]}, "stages": stages}))
    profile = take_profile(start(config.file), config, Requests({"x": floats(1)}, 8), 0.9)
    assert profile.slowest == 0 and profile.busy(1) < 0.6 * profile.busy(0)
    assert all(each.title.startswith("batch with") == each.stage for each in profile.slices)


def made_up(*stages, front=0.1, cores=8, nodes=(1, 1)):
    """Stages `a` and `b` of a cut model, at one request a second. Each says what differs."""
    plans, described, times, slices = [], [], [], []
    for i, (name, stage) in enumerate(zip("ab", stages, strict=True)):
        busy, copy, mode = stage.get("busy", 1), stage.get("copy", 0), stage.get("mode", "replay")
        placement = replace(Placement(Device("cpu"), []), **stage.get("placement", {}))
        part = Part("", [], [], function=stage.get("function", ""))
        plans.append(StagePlan(name, part, [placement], stage.get("reads", [i]), [i + 1]))
        about = {"name": name, "device": str(placement.device), "device_name": "", "nodes": 9}
        described.append(about | {"cpu_nodes": stage.get("cpu_nodes", 0), "replay": "bound"})
        times.append(
            described[-1] | {"wait": 0, "compute": busy - copy, "copy": copy, "share": busy}
        )
        slices.append(Slice(i, 0, i, i + busy, busy - copy, copy, mode, 0, range(1, 2)))
    config = configure({"model": "m.onnx", "devices": ["cpu", "cpu"]})
    timed = [NodeTime("a", f"n{i}", "Conv", seconds) for i, seconds in enumerate(nodes)]
    plan = Plan("m", (), (), (), tuple(plans))
    return Profile(config, plan, described, times, 1, front, cores, slices, [], timed)


REMOTE, GPU = Device("cpu", site=Host("board:7070", Path("token"))), Device("opencl")


@pytest.mark.parametrize(
    ("stages", "keys", "expected"),
    [
        (({}, {"busy": 0.5}), {}, ["'a' holds the others up", "earlier", "about 25%"]),
        (({}, {"busy": 0.5, "reads": [0]}), {}, ["'a' holds the others up", "a faster device"]),
        (({"busy": 0.2}, {}), {}, ["'b' holds the others up", "later", "about 40%"]),
        (({}, {"busy": 0.5}), {"nodes": (9, 1)}, ["one node, 'n0'", "`replicas: 2`, or"]),
        (({"busy": 0.3}, {"busy": 0.1}), {"front": 0.9}, ["front process is the", "`batching` on"]),
        (({"busy": 0.3}, {"busy": 0.1}), {}, ["wait for work", "30%"]),
        (({"placement": {"threads": 4}}, {}), {"cores": 2}, ["5.0 threads are busy on 2"]),
        (({}, {"copy": 0.4, "placement": {"device": REMOTE}}), {}, ["40% of its", "faster link"]),
        (({}, {"mode": "eager"}), {}, ["'b' replays only 0 of 1", "depend on the data"]),
        (({}, {"mode": "eager", "placement": {"capture": False}}), {}, ["`capture: false`"]),
        (({}, {"cpu_nodes": 2}), {}, ["'b' leaves 2 of its 9 nodes"]),
        (({}, {"placement": {"device": GPU}}), {}, ["'b' launches its kernels one by one"]),
        (({"busy": 0.1}, {"function": "f"}), {}, ["`replicas: 2`, or make its function faster"]),
    ],
)
def test_advice_follows_the_measurements(stages, keys, expected):
    (advice,) = advise(made_up(*stages, **keys))
    assert all(words in " ".join(advice) for words in expected), advice


@pytest.mark.parametrize("last", [{"busy": 0.9}, {"busy": 0.1, "function": "f", "mode": "eager"}])
def test_the_page_says_when_nothing_needs_to_change(last):
    assert "Nothing needs to change" in Page(render_page(made_up({}, last))).text["advice"]


def test_a_file_that_cannot_be_written_is_refused_before_the_pipeline_starts(stageline, tmp_path):
    config = write_config(tmp_path, {"model": "absent.onnx"})
    trace, page = tmp_path / "trace.json", tmp_path / "absent/page.html"
    done = stageline("profile", config, "--trace", trace, "--html", page)
    assert done.stderr == f"error: cannot write {page}: No such file or directory\n"
    assert done.returncode == 2 and not trace.exists()
