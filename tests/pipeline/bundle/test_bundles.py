import json
import shutil
import threading
import zipfile
from functools import partial
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file, save_file

from stageline.pipeline import ConfigError
from stageline.pipeline.bundle import archive
from stageline.pipeline.config.configure import configure
from stageline.pipeline.planner.planner import make_parts
from stageline.pipeline.tools import build as builder
from tests.support.models import assert_same, floats, reference, write
from tests.support.serving import build, stageline, write_config

FORMAT_1 = Path(__file__).with_name("format1.stageline")
WORDS = {"text": ["a", "three"]}


def write_source(folder):
    """What format1.stageline was built from: functions around a cut model with an operator."""
    (folder / "letters").mkdir(parents=True)
    (folder / "letters/__init__.py").write_text(
        "from pathlib import Path\nBONUS = int((Path(__file__).parent / 'bonus.txt').read_text())\n"
    )
    (folder / "letters/bonus.txt").write_text("1")
    (folder / "unrelated.py").write_text("SECRET = 1\n")
    (folder / "steps.py").write_text(
        "import numpy as np\n\n\ndef count(text):\n    from letters import BONUS\n\n"
        "    return {'x': np.array([[len(each) + BONUS] for each in text], np.float32)}\n"
    )
    (folder / "ops.py").write_text(
        "from stageline.pipeline import elementwise\n\n\n"
        "@elementwise('com.example.Square', 'x * x')\ndef square(x):\n    return x * x\n"
    )
    text = "g (float[N,1] x) => (float[N,2] y) { a = MatMul(x, w) y = com.example.Square(a) }"
    write(folder / "m.onnx", text, w=np.array([[1, 10]], np.float32))
    stages = [{"name": "count", "python": "steps.py:count"}, {"until": "a"}, {"name": "last"}]
    config = {"model": "m.onnx", "ops": "ops.py", "stages": stages, "sample": {"text": ["a"]}}
    return write_config(folder, config | {"name": "tiny", "queue": {"depth": 2}})


def check(pipeline):
    assert pipeline.infer(WORDS)[0].tolist() == [[4, 400], [36, 3600]]
    assert [stage["name"] for stage in pipeline.describe()["stages"]] == ["count", "stage1", "last"]
    assert pipeline.describe()["name"] == "tiny"


def test_a_bundle_of_format_1_opens(start):
    check(start(FORMAT_1))


def test_a_bundle_needs_nothing_of_its_source_and_takes_only_what_is_imported(start, tmp_path):
    bundle = build(write_source(tmp_path / "source"), tmp_path / "tiny.stageline")
    shutil.rmtree(tmp_path / "source")
    check(start(bundle))
    with zipfile.ZipFile(bundle) as members:
        assert not any("unrelated" in name or ".pyc" in name for name in members.namelist())
    assert str(tmp_path).encode() not in bundle.read_bytes()


def test_every_command_takes_one(serve, tmp_path):
    np.savez(tmp_path / "words.npz", **WORDS)
    again = build(FORMAT_1, tmp_path / "again.stageline")
    for command, *rest in (
        ("run", tmp_path / "words.npz", "-o", tmp_path / "out"),
        ("verify",),
        ("profile", "--seconds", 0.05),
    ):
        done = stageline(command, again, *rest)
        assert done.returncode == 0, done.stderr
    check(serve({"model": str(again)}).client())


def test_keys_beside_it_change_its_settings_but_not_its_cuts(start):
    pipeline = start({"model": FORMAT_1, "stages": [{"name": "last", "replicas": 2}]})
    check(pipeline)
    assert [len(stage["pids"]) for stage in pipeline.describe()["stages"]] == [1, 1, 2]
    for keys, message in [
        ({"stages": [{}, {"until": "x"}]}, "until: this is settled in the bundle"),
        ({"stages": [{"name": "lats"}]}, "no such stage; did you mean 'last'"),
        ({"devices": ["cpu"] * 4}, "no such stage"),
        ({"queue": {"depht": 1}}, "did you mean 'depth'"),
        ({"name": {"a": "b"}}, "name: should be a valid string"),
    ]:
        with pytest.raises(ConfigError, match=message):
            start({"model": FORMAT_1} | keys)


def test_an_empty_key_beside_it_leaves_the_bundles_value():
    empty = {"name": None, "outputs": None, "server": None, "queue": {"depth": None}}
    config = configure({"model": FORMAT_1, "stages": [{"name": None}, {"until": None}]} | empty)
    assert dict(config) == dict(configure({"model": FORMAT_1}))


@pytest.fixture
def download(tmp_path):
    """The URL of a file that holds 3."""
    (tmp_path / "factor").write_text("3")

    class KeepingAlive(SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(KeepingAlive, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{web.server_port}/factor"
        web.shutdown()


DOWNLOADING = """
import os
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

def factor(kept):
    if not kept.exists():
        kept.write_bytes(build_opener(ProxyHandler({})).open(os.environ["URL"]).read())
    return int(kept.read_text())
"""


@pytest.mark.parametrize(
    "code",
    [
        "N = factor(Path(__file__).with_name('kept'))\ndef scale(x): return {'y': N * x}",
        "def scale(x): return {'y': factor(Path.home() / 'kept') * x}",
    ],
    ids=["at import", "into a cache, when called"],
)
def test_python_that_downloads_is_refused(tmp_path, monkeypatch, download, code):
    monkeypatch.setenv("URL", download)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "steps.py").write_text(DOWNLOADING + code)
    keys = {"stages": [{"python": f"{tmp_path}/steps.py:scale"}], "sample": {"x": [1]}}
    with pytest.raises(ConfigError, match=r"'stage0' would not start .* reach 127\.0\.0\.1"):
        builder.build(configure(keys), bundle := tmp_path / "m.stageline", with_weights=True)
    assert (tmp_path / "kept").exists() and not bundle.exists()


@pytest.mark.parametrize(
    "code",
    [
        "def scale(x): return {'y': ask(HTTPConnection(HOST)) * x}",
        "kept = HTTPConnection(HOST)\ndef scale(x): return {'y': ask(kept) * x}",
    ],
    ids=["on a new connection", "on one that it keeps"],
)
def test_python_that_calls_a_service_is_bundled_with_a_warning(
    tmp_path, download, start, caplog, code
):
    (tmp_path / "steps.py").write_text(
        f"from http.client import HTTPConnection\nHOST = {download.split('/')[2]!r}\n"
        "def ask(link): link.request('GET', '/factor'); return int(link.getresponse().read())\n"
        + code
    )
    keys = {"stages": [{"python": f"{tmp_path}/steps.py:scale"}], "sample": {"x": [1]}}
    builder.build(configure(keys), bundle := tmp_path / "m.stageline", with_weights=True)
    assert "the bundle will not run offline" in caplog.text
    assert start(bundle).infer({"x": [2]})[0].tolist() == [6]


def test_without_weights_it_needs_their_file(start, tmp_path):
    bundle = build(FORMAT_1, tmp_path / "bare.stageline", "--no-weights")
    check(start(bundle))
    assert (tmp_path / "bare.safetensors").stat().st_mode == bundle.stat().st_mode
    for weights, message in (None, "the bundle has none"), ({"a": "b"}, "the path of a file"):
        with pytest.raises(ConfigError, match=message):
            start({"model": bundle, "weights": weights})
    moved = (tmp_path / "bare.safetensors").rename(tmp_path / "moved.safetensors")
    with pytest.raises(ConfigError, match=r"`weights`: cannot read .*bare\.safetensors"):
        start(bundle)
    check(start({"model": bundle, "weights": moved}))
    moved.write_bytes((2).to_bytes(8, "little") + b"{}")
    with pytest.raises(ConfigError, match="missing, such as 'w'"):
        start({"model": bundle, "weights": moved})


def test_a_build_neither_overwrites_a_checkpoint_nor_ships_a_secret(tmp_path):
    config, bundle = configure(write_source(tmp_path)), tmp_path / "m.stageline"
    save_file({"precious": floats(1)}, checkpoint := tmp_path / "m.safetensors")
    with pytest.raises(ConfigError, match="is in the way"):
        builder.build(config, bundle, with_weights=False)
    assert list(load_file(checkpoint)) == ["precious"]
    (tmp_path / "letters/token").write_text("secret")
    given = yaml.safe_load((tmp_path / "pipeline.yaml").read_text())
    write_config(tmp_path, given | {"server": {"token_file": "letters/token"}})
    with pytest.raises(ConfigError, match=r"token is secret.*steps\.py"):
        builder.build(configure(tmp_path / "pipeline.yaml"), bundle, with_weights=True)


def test_an_absent_device_does_not_keep_other_stages_from_being_measured(model, tmp_path):
    path = model("g (float[2] x) => (y) { a = Neg(x) b = Abs(a) y = Exp(b) }")
    config = configure({"model": path, "stages": [{"device": "adreno:7", "until": "a"}, {}, {}]})
    assert [stage.part.nodes for stage in make_parts(config, tmp_path).stages] == [1, 1, 1]


@pytest.mark.parametrize(
    "device",
    [pytest.param("opencl", marks=pytest.mark.opencl), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_it_starts_with_no_measuring_compiling_or_tuning(start, model, tmp_path, device):
    text = "g (float[64,256] x) => (y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }"
    path, x = model(text, w=floats(256, 256)), {"x": floats(64, 256)}
    expected, config = reference(path, x), {"model": str(path), "devices": [device, "cpu"]}
    bundle = build(write_config(tmp_path, config), tmp_path / "m.stageline")
    path.unlink()
    shutil.rmtree(cache := tmp_path / "cache/stageline")
    assert_same(start(bundle).infer(x), expected, 1e-4)
    assert not cache.exists()
    other = start({"model": bundle, "stages": [{"precision": "fp16"}]})  # for which it has nothing
    assert_same(other.infer(x), expected, 1e-2)
    assert list(cache.glob("kernels/*"))


def test_it_can_be_built_for_a_device_that_is_not_here_if_its_cuts_are_named(
    model, tmp_path, start
):
    path = str(model("g (float[2] x) => (y) { a = Neg(x) y = Abs(a) }"))
    stages = [{"device": "adreno:7", "until": "a"}, {"cores": 999}]
    bundle = build(
        write_config(tmp_path, {"model": path, "stages": stages}), tmp_path / "m.stageline"
    )
    with pytest.raises(ConfigError, match="adreno:7 is absent"):
        start(bundle)
    kept = bundle.read_bytes()
    config = write_config(tmp_path, {"model": path, "devices": ["adreno:7", "cpu"]})
    done = stageline("build", config, "-o", bundle)
    assert done.returncode == 2 and "cannot be measured; give them `until`" in done.stderr
    assert bundle.read_bytes() == kept


def rewritten(members, summed=True):
    def damage(path):
        with zipfile.ZipFile(FORMAT_1) as original:
            contents = {name: original.read(name) for name in original.namelist()}
        contents |= {name: change(contents.get(name)) for name, change in members.items()}
        if summed:
            del contents["SHA256SUMS"]
            sums = (f"{sha256(data).hexdigest()}  {name}\n" for name, data in contents.items())
            contents["SHA256SUMS"] = "".join(sums)
        with zipfile.ZipFile(path, "w") as changed:
            for name, data in contents.items():
                changed.writestr(name, data)

    return damage


def manifest(old, new):
    return {"manifest.json": lambda text: text.replace(old.encode(), new.encode())}


def test_a_bundle_keeps_its_wires_even_where_its_keys_would_be_refused(start, tmp_path):
    misspelt = '"until": "a", "inputs": {"x": "cuont.x"}'
    rewritten(manifest('"until": "a"', misspelt))(path := tmp_path / "old.stageline")
    assert configure(path).stages[1].inputs
    check(pipeline := start(path))
    wires = [stage["inputs"] for stage in pipeline.describe()["stages"]]
    assert wires == [{"text": "text"}, {"x": "count.x"}, {"a": "stage1.a"}]


def flipped(path):
    path.write_bytes(FORMAT_1.read_bytes().replace(b"x * x", b"x + x"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: None, "cannot read"),
        (lambda path: path.write_bytes(FORMAT_1.read_bytes()[:-500]), "is truncated"),
        (lambda path: path.write_bytes(FORMAT_1.read_bytes()[500:]), "damaged"),
        (flipped, "damaged or altered: Bad CRC-32"),
        (rewritten({"stages/0/0/steps.py": lambda _: b"1/0"}, False), "steps.py does not match"),
        (rewritten(manifest("tiny", "huge"), False), "manifest.json does not match its checksum"),
        (rewritten({"extra": lambda _: b""}, False), "not those that it has checksums for"),
        (rewritten(manifest('"format": 1', '"format": 2')), "newer format 2.*upgrade"),
        (rewritten({"manifest.json": lambda _: json.dumps([]).encode()}), "has no format"),
        (rewritten({"../outside": lambda _: b""}), "'../outside' leaves its folder"),
        (rewritten({"/outside": lambda _: b""}), "'/outside' leaves its folder"),
        (rewritten(manifest("0/steps.py", "../../x.py")), "leaves its folder"),
        (rewritten({"zeros": lambda _: bytes(2 << 20)}), r"unpacks to 2,1\d\d,\d+ bytes"),
    ],
)
def test_a_bad_bundle_is_refused_by_cause(start, tmp_path, monkeypatch, damage, message):
    monkeypatch.setattr(archive, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr("subprocess.Popen", None)  # nothing is to run
    damage(path := tmp_path / "bad.stageline")
    with pytest.raises(ConfigError, match=message):
        start(path)
