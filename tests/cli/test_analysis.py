"""`plan`, `verify` and `profile`, and `Pipeline.inspect`."""

import html
import json
import re

import ml_dtypes
import numpy as np
import pytest
import yaml

from stageline.pipeline import InputError
from tests.support.models import assert_same, floats, reference
from tests.support.serving import write_config

# Magnifies the last bits of Erf, in which devices differ, until they are all that is left.
TOUCHY = """g (float[N] x) => (y) <float big = {10000000}> {
    a = Neg(x)  e = Erf(a)  m = Mul(e, big)  whole = Floor(m)
    rest = Sub(m, whole)  y = Abs(rest) }"""


@pytest.fixture
def layers(model):
    body = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(4))
    weights = {f"w{i}": floats(512, 512, seed=i) / 20 for i in range(4)}
    return model(f"g (float[N,512] x0) => (x4) {{ {body} }}", **weights)


def test_plan_writes_the_measured_winner_as_a_file_that_verifies(
    stageline, layers, tmp_path, start
):
    (tmp_path / "out").mkdir()
    file, page = tmp_path / "out/best.yaml", tmp_path / "plan.html"
    flags = "--devices", "cpu,cpu", "--shape", "x0=2x512", "-o", file, "--html", page, "--json"
    done = stageline("plan", layers, *flags)
    layouts = json.loads(done.stdout)["layouts"]
    assert sum(each["plain"] for each in layouts) == 2
    assert layouts[0]["measured"] <= 1.02 * min(each["measured"] for each in layouts)
    shown = html.unescape(page.read_text())
    assert all(each["layout"] in shown for each in layouts) and "float32[2, 512]" in shown
    assert shown.count('class="stage') == len(layouts[0]["config"]["stages"])
    assert file.read_text().startswith("# Best for throughput")
    assert yaml.safe_load(file.read_text()) == layouts[0]["config"] | {"model": "../model.onnx"}
    assert_same(
        start(file).infer({"x0": floats(3, 512)}), reference(layers, {"x0": floats(3, 512)})
    )
    assert stageline("verify", file).returncode == 0


def test_plan_splits_for_memory_and_otherwise_says_that_it_does_not_pay(
    stageline, model, layers, tmp_path, monkeypatch
):
    def plan(path, *flags):
        common = "--devices", "cpu,cpu", "--goal", "latency", "-o", tmp_path / "p.yaml"
        return stageline("plan", path, *common, *flags)

    assert plan(layers, "--memory", "2.5MiB").returncode == 0
    assert yaml.safe_load((tmp_path / "p.yaml").read_text())["stages"][0]["until"] == "x2"
    refused = plan(layers, "--memory", "1MiB")
    assert refused.returncode == 2 and "give each device 2.1MiB" in refused.stderr
    monkeypatch.setattr("stageline.pipeline.tools.trial._TIE", 1e3)  # or a busy machine decides
    tiny = model("g (float[4] x) => (y) { a = Neg(x) y = Abs(a) }")
    assert "Splitting does not pay" in plan(tiny).stdout


def test_plan_does_not_batch_where_the_graph_leaves_doubt(stageline, model, tmp_path):
    body = "a = MatMul(x, w) two = Concat<axis=0>(a, a) y, z = Split(two)"
    path = model(f"g (float[N,1024] x) => (y) {{ {body} }}", w=floats(1024, 1024))
    done = stageline("plan", path, "--devices", "cpu", "-o", tmp_path / "p.yaml", "--json")
    assert not any("batching" in each["config"] for each in json.loads(done.stdout)["layouts"])
    assert "without batching, since the Concat node 'two'" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--devices", "gpu"], "--devices: 'gpu' is not a device"),
        (["--devices", "cuda:63"], "cuda:63 is absent"),
        (["--devices", "cpu", "--shape", "1x512"], "is not NAME=SIZES"),
        (["--devices", "cpu", "--shape", "x=1x512"], "did you mean 'x0'"),
        (["--devices", "cpu", "--memory", "1GiB,2GiB"], "one for each device"),
        (["--devices", "cpu", "--memory", "0"], "--memory: give one size"),
        (["--devices", "cpu", "--html", "/"], "cannot write /: Is a directory"),
    ],
)
def test_plan_refuses_a_wrong_call(stageline, layers, tmp_path, flags, message):
    done = stageline("plan", layers, *flags, "-o", tmp_path / "p.yaml")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and message in done.stderr
    assert not (tmp_path / "p.yaml").exists()


@pytest.mark.opencl
def test_verify_names_the_first_stage_and_tensor_that_differ(stageline, model, tmp_path):
    stages = [{"name": "fine", "until": "a"}, {"name": "odd", "device": "opencl"}]
    config = {"model": str(model(TOUCHY)), "stages": stages, "shapes": {"x": [1000]}}
    done = stageline("verify", write_config(tmp_path, config))
    assert done.returncode == 1
    assert "first tensor to differ is 'rest', in stage 'odd' (opencl:0)" in done.stdout


def test_verify_allows_for_random_operators_and_checks_the_rest(stageline, model, tmp_path):
    path = model(
        """g (float[N] x) => (rare, b, float[N] x) <float far = {9}> {
        r = RandomNormalLike(x)  b = Neg(x)  rare = Greater(r, far) }"""
    )
    config = write_config(tmp_path, {"model": str(path), "stages": [{"until": "r"}, {}]})
    done = stageline("verify", config, "--json")
    tensors = {each["tensor"]: each["difference"] for each in json.loads(done.stdout)["tensors"]}
    assert (done.returncode, tensors) == (0, {"r": "random", "rare": "random", "b": 0, "x": 0})


@pytest.mark.opencl
@pytest.mark.parametrize(
    "body",
    [
        "r = RandomNormalLike(x) a = Add(x, r) y = com.example.Twice(a)",
        "a = Neg(x) b = com.example.Twice(a) y = Multinomial(b)",
    ],
)
def test_verify_finds_a_wrong_kernel_beside_a_random_operator(stageline, model, tmp_path, body):
    (tmp_path / "ops.py").write_text(
        "from stageline.pipeline import elementwise\n"
        "twice = elementwise('com.example.Twice', 'x * 3.0f')(lambda x: x * 2)"
    )
    path = model(f"g (float[1,8] x) => (y) {{ {body} }}")
    config = {"model": str(path), "ops": ["ops.py"], "devices": ["opencl"]}
    done = stageline("verify", write_config(tmp_path, config), "--json")
    wrong = json.loads(done.stdout)["first_wrong"]
    assert (done.returncode, wrong["device"]) == (1, "opencl:0")
    assert wrong["difference"] == pytest.approx(0.5) and f"{wrong['tensor']} = com." in body


def test_verify_gives_the_reference_the_draws_of_a_function(stageline, model, tmp_path):
    (tmp_path / "f.py").write_text("import random\ndef f(x): return {'a': x + random.random()}")
    path = model("g (float[N] a) => (y) { y = Neg(a) }")
    config = {"stages": [{"python": "f.py:f"}, {"model": str(path)}], "sample": {"x": [1.0]}}
    done = stageline("verify", write_config(tmp_path, config), "--json")
    differences = [each["difference"] for each in json.loads(done.stdout)["tensors"]]
    assert (done.returncode, differences) == (0, ["random", 0, 0, "random"])


def test_verify_does_not_pass_what_it_could_not_compare(stageline, model, tmp_path):
    body = "fine = Sub(x, far) nan = Log(fine) best = ArgMax(nan)"
    body += " over = Greater(x, far) none = NonZero(over)"
    path = model(f"g (float[4] x) => (fine, best, none) <float far = {{99}}> {{ {body} }}")
    done = stageline("verify", write_config(tmp_path, {"model": str(path)}))
    assert done.returncode == 1 and "Not verified: 'nan' is not finite" in done.stdout
    assert re.search(r"none +empty", done.stdout)


@pytest.mark.parametrize("end", ["y = Greater(nan, far)", "y = Pad(nan, one)"])
def test_verify_is_not_fooled_by_what_hides_nan(stageline, model, tmp_path, end):
    head = "g (float[4] x) => (y) <float far = {99}, int64[2] one = {0, 1}>"
    path = model(f"{head} {{ low = Sub(x, far) nan = Log(low) {end} }}")
    done = stageline("verify", write_config(tmp_path, {"model": str(path)}))
    assert done.returncode == 1 and "is not finite" in done.stdout


@pytest.mark.opencl
def test_verify_does_not_blame_a_stage_that_is_more_exact_than_onnx_runtime(
    stageline, model, tmp_path
):
    body = "w = DequantizeLinear<axis=0, block_size=32>(q, s) y = MatMul(x, w)"
    body += " a = Sub(x, far) z = Sigmoid(a)"
    path = model(
        f"g (float[2,64] x) => (y, z) <float far = {{15}}> {{ {body} }}",
        opset=21,
        q=np.clip(floats(64, 64) * 3, -8, 7).astype(ml_dtypes.int4),
        s=floats(2, 64, seed=1),
    )
    done = stageline("verify", write_config(tmp_path, {"model": str(path), "devices": ["opencl"]}))
    assert done.returncode == 0 and "within 0.0001 of" in done.stdout


@pytest.mark.opencl
def test_verify_gives_each_stage_the_tolerance_of_its_own_precision(stageline, model, tmp_path):
    path = model("g (float[4] x) => (y) { a = Neg(x) y = Abs(a) }")
    stages = [{"until": "a"}, {"device": "opencl", "precision": "fp16"}]
    config = write_config(tmp_path, {"model": str(path), "stages": stages})
    report = json.loads(stageline("verify", config, "--json").stdout)
    assert [each["tolerance"] for each in report["tensors"]] == [1e-4, 1e-2, 1e-2]


@pytest.mark.opencl
def test_inspect_gives_inner_tensors_as_the_device_computes_them(model, start):
    path, request = model(TOUCHY), {"x": floats(1000)}
    pipeline = start({"model": path, "stages": [{"until": "a"}, {"device": "opencl"}]})
    inner = pipeline.inspect(request, ["rest", "a", "stage1.e"])
    np.testing.assert_array_equal(inner["a"], -request["x"])
    np.testing.assert_array_equal(inner["rest"], inner["stage1.e"] * np.float32(1e7) % 1)
    np.testing.assert_array_equal(inner["rest"], pipeline.infer(request)[0])
    with pytest.raises(InputError, match="did you mean 'whole'"):
        pipeline.inspect(request, ["hole"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.opencl)])
def test_profile_names_the_slowest_stage_and_node(stageline, model, tmp_path, device):
    body = "a = Neg(x) b = Abs(a) [heavy] c = MatMul(b, w) y = Relu(c)"
    path = model(f"g (float[64,1024] x) => (y) {{ {body} }}", w=floats(1024, 1024))
    stages = [{"until": "a"}, {"name": "slow", "device": device}]
    config = write_config(tmp_path, {"model": str(path), "stages": stages})
    report = json.loads(stageline("profile", config, "--seconds", 0.3, "--json").stdout)
    assert (report["bottleneck"], report["nodes"][0]["node"]) == ("slow", "heavy")
    assert "The bottleneck is" in stageline("profile", config, "--seconds", 0.1).stdout
