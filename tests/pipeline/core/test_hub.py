"""The real huggingface_hub, against a hub on loopback and against a cache laid out by hand."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

from stageline.common.errors import ConfigError, Unavailable
from stageline.pipeline.config.configure import configure
from stageline.pipeline.core.hub import fetch
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.graph.reader import read_model, runnable
from stageline.pipeline.planner.planner import make_plan
from tests.support.models import assert_same, floats, parse, reference

COMMIT = "c0ffee00" * 5
WEIGHT = floats(80, 80)


def digest(data):
    return hashlib.sha256(data).hexdigest()


def model_bytes(location):
    proto = parse("g (float[N,80] x) => (y) { y = MatMul(x, w) }")
    weight = proto.graph.initializer.add(name="w", data_type=1, dims=[80, 80])
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    return proto.SerializeToString()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.fixture
def served(cache, monkeypatch):
    """By path, the bytes or the status that the hub answers with."""
    answers = {}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            answer = answers.get(unquote(self.path), 404)
            status, data = (answer, b"") if isinstance(answer, int) else (200, answer)
            self.send_response(status)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", digest(data))
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield answers
        server.shutdown()


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("hf://o/r/onnx/my model.onnx", "main"),
        ("hf://o/r@v1/onnx/my model.onnx", "v1"),
        ("hf://o/r@refs/pr/7/onnx/my model.onnx", "refs/pr/7"),
        ("hf://o/r@new%2Fidea/onnx/my model.onnx", "new/idea"),
        ("https://huggingface.co/o/r/resolve/v1/onnx/my%20model.onnx?download=true", "v1"),
        ("https://hf.co/o/r/blob/refs%2Fpr%2F7/onnx/my%20model.onnx", "refs/pr/7"),
    ],
)
def test_a_model_and_its_data_come_from_the_revision_that_is_named(served, source, revision):
    served[f"/o/r/resolve/{revision}/onnx/my model.onnx"] = model_bytes("./weights/w")
    served[f"/o/r/resolve/{revision}/onnx/weights/w"] = WEIGHT.tobytes()
    weight = load_model(source).graph.model.graph.initializers["w"]
    assert_same([weight.const_value.numpy()], [WEIGHT], tolerance=0)


def test_a_second_start_follows_a_branch_that_has_moved(served, tmp_path, monkeypatch):
    served["/o/r/resolve/main/model.onnx"] = model_bytes("w")
    for commit, weight in ("a" * 40, WEIGHT), ("b" * 40, -WEIGHT):
        monkeypatch.setitem(globals(), "COMMIT", commit)
        served["/o/r/resolve/main/w"] = weight.tobytes()
        (folder := tmp_path / commit).mkdir()
        (stage,) = make_plan(configure({"model": "hf://o/r/model.onnx"}), folder).stages
        assert_same(reference(stage.part.path, {"x": np.eye(80, dtype="f")}), [weight])


@pytest.mark.parametrize(
    "source",
    [
        "hf://o/r",
        "hf://o/r@/model.onnx",
        "https://huggingface.co/o/r/tree/main",
        "https://huggingface.co.example/o/r/resolve/main/model.onnx",
        "s3://bucket/folder/model.onnx",
    ],
)
def test_other_urls_are_refused_with_the_forms_that_work(cache, source):
    with pytest.raises(ConfigError, match=r"names no file on Hugging Face; write hf://.*its path"):
        fetch(source)


@pytest.mark.parametrize("status", [401, 403, 404, 429, 503])
def test_only_a_failure_that_may_pass_is_unavailable(served, monkeypatch, status):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the library backs off between tries
    served["/o/r/resolve/main/model.onnx"] = status
    with pytest.raises(ConfigError, match=r"cannot fetch hf://o/r/model\.onnx") as caught:
        fetch("hf://o/r/model.onnx")
    assert isinstance(caught.value, Unavailable) == (status >= 429)


def test_an_invalid_name_and_a_miss_while_offline_do_not_pass(cache):
    for source, remedy in ("hf://o/r!/m.onnx", "check the name"), ("hf://o/r/m.onnx", "OFFLINE"):
        with pytest.raises(ConfigError, match=remedy) as caught:
            fetch(source)
        assert not isinstance(caught.value, Unavailable)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def store(cache, name, data, repository="models--o--r", shelf=None):
    """A file as the library leaves it. Large ones are on a `shelf` of the store that all share."""
    blob = cache / repository / "blobs" / digest(data)
    target = cache / "blobs" / shelf / blob.name if shelf else blob
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(data)
    if shelf:
        link(blob, target)
    return link(cache / repository / "snapshots" / COMMIT / name, blob)


@pytest.mark.parametrize("shelves", [(None, None), (None, "bb"), ("aa", None), ("aa", "bb")])
def test_data_is_found_wherever_the_cache_keeps_it(cache, tmp_path, shelves):
    path = store(cache, "onnx/model.onnx", model_bytes("w"), shelf=shelves[0])
    store(cache, "onnx/w", WEIGHT.tobytes(), shelf=shelves[1])
    assert load_model(f"hf://o/r@{COMMIT}/onnx/model.onnx").path == path
    x = floats(2, 80)
    assert_same(reference(runnable(path, tmp_path), {"x": x}), [x @ WEIGHT])


def test_a_model_reaches_no_file_but_its_own(cache, tmp_path):
    theirs = store(cache, "w", WEIGHT.tobytes(), "models--other--private", shelf="aa")
    (secret := tmp_path / "secret").write_bytes(WEIGHT.tobytes())
    snapshot = cache / "models--o--r" / "snapshots" / COMMIT
    link(snapshot / "planted", secret)
    targets = theirs, theirs.resolve(), secret
    locations = ["planted", *map(str, targets), *(os.path.relpath(t, snapshot) for t in targets)]
    for i, location in enumerate(locations):
        path, asked = store(cache, f"{i}.onnx", model_bytes(location), shelf="aa"), []
        with pytest.raises(ConfigError, match="outside its folder"):
            read_model(path, asked.append)
        assert asked in ([], ["planted"])
