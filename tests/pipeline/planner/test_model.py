"""A second start: what it reuses, and what it has to notice."""

import json
import os
import py_compile
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from stageline.common.errors import ConfigError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.core import cache, memo
from stageline.pipeline.partition.costs import Speed
from stageline.pipeline.planner import cutting, devices
from stageline.pipeline.planner.planner import make_plan
from stageline.pipeline.planner.profiler import NodeProfiler
from stageline.pipeline.tools.build import build
from tests.support.decoders import cut, write_decoder, write_growing
from tests.support.models import floats, parse, reference
from tests.support.observe import pids

GRAPH = "g (float[N,80] x) => (y) { a = MatMul(x, w) b = Neg(a) y = Concat<axis=1>(b, x) }"
W, X = floats(80, 80), np.eye(80, dtype="f")
TWO = [{"until": "a"}, {}]


def save(path, w=W, external=False):
    path.with_name("data").unlink(missing_ok=True)
    onnx.save(parse(GRAPH, w=w), path, save_as_external_data=external, location="data")
    return path


def weight_in(plan):
    return reference(plan.stages[0].part.path, {"x": X})[0]


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "model.onnx")


@pytest.fixture
def planner(tmp_path, monkeypatch):
    class Planner:
        """Plans in a new folder each time, and says whether that took a cut."""

        def __call__(self, model, **keys):
            (folder := tmp_path / f"plan{next(numbers)}").mkdir()
            self.has_cut = False
            return make_plan(configure({"model": model} | keys), folder)

        def cuts(self, model, **keys):
            self(model, **keys)
            return self.has_cut

    def cut_model(*arguments, real=cutting.cut_model):
        planner.has_cut = True
        return real(*arguments)

    def even(profiler, *_):
        return Speed([1.0] * len(profiler._graph.nodes), 0.0, 1.0, "")

    numbers, planner = count(), Planner()
    monkeypatch.setattr(cutting, "cut_model", cut_model)
    monkeypatch.setattr(NodeProfiler, "measure_speed", even)
    return planner


def contents(plan):
    """With the bytes of its files in place of their paths."""
    parts = [(s, [file.read_bytes() for file in s.part.files]) for s in plan.stages]
    return replace(plan, stages=[(replace(s, part=replace(s.part, path=b))) for s, b in parts])


def test_a_second_plan_is_the_first_in_files_of_its_own(planner, path, tmp_path):
    decoder = write_decoder(tmp_path / "decoder", layers=2)
    for model, keys in (path, {}), (decoder, {"generate": {}}):
        first, second = (planner(model, devices=["cpu"] * 2, **keys) for _ in range(2))
        assert not planner.has_cut
        assert contents(second) == contents(first)
        assert second.stages[0].part.path != first.stages[0].part.path


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_are_noticed_in_a_file_of_the_same_size_and_time(planner, path, external):
    planner(save(path, W, external), stages=TWO)
    before = (file := path.with_name("data") if external else path).stat()
    file.write_bytes(file.read_bytes().replace(W.tobytes(), (2 * W).tobytes()))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(weight_in(planner(path, stages=TWO)), 2 * W)


def test_data_that_has_gone_or_left_its_folder_is_refused_again(planner, tmp_path):
    (tmp_path / "own").mkdir()
    planner(path := save(tmp_path / "own/model.onnx", external=True))
    path.with_name("data").rename(tmp_path / "elsewhere")
    with pytest.raises(ConfigError, match="missing or truncated"):
        planner(path)
    path.with_name("data").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ConfigError, match="outside its folder"):
        planner(path)


def test_the_file_of_weights_and_the_model_under_it_are_both_noticed(planner, path, tmp_path):
    keys = {"stages": TWO, "weights": tmp_path / "w.safetensors"}
    for times in 2, 2, 3, 2:
        save_file({"w": times * W}, keys["weights"])
        np.testing.assert_array_equal(weight_in(planner(path, **keys)), times * W)
    onnx.save(parse(GRAPH.replace("a = MatMul(x, w)", "m = MatMul(x, w) a = Neg(m)"), w=W), path)
    np.testing.assert_array_equal(weight_in(planner(path, **keys)), -2 * W)


def test_each_setting_that_bears_on_the_cuts_is_noticed(planner, path):
    settings = [
        {},
        {"stages": TWO},
        {"stages": [{"until": "b"}, {}]},
        {"stages": [{}, {}]},
        {"stages": [{"threads": 3}, {}]},
        {"stages": [{"replicas": 2}, {}]},
        {"stages": [{}, {}], "shapes": {"x": [5, 80]}},
        {"stages": [{}, {}], "sample": {"x": floats(6, 80)}},
    ]
    assert all(planner.cuts(path, **keys) for keys in settings)
    assert not any(planner.cuts(path, **keys, queue={"depth": 9}) for keys in settings)
    with pytest.raises(ConfigError, match=r"only 1\.0KiB of memory"):
        planner(path, stages=[{"until": "a", "memory": "1KiB"}, {}])


def test_other_cores_are_noticed(planner, path, monkeypatch):
    found = devices.find_devices("cpu")
    for cores, quota in (2, 2), (4, 4), (4, 2):
        machine = found._replace(cores=[*range(cores)], quota=quota)
        monkeypatch.setattr(devices, "find_devices", lambda _, machine=machine: machine)
        assert planner.cuts(path, devices=["cpu"] * 2)


def test_another_host_or_another_device_there_is_noticed(planner, path, tmp_path, monkeypatch):
    found = devices.find_devices("cpu")
    other = found._replace(devices=[found.devices[0]._replace(name="another")])

    def cuts(host, machine):
        monkeypatch.setattr(devices.remote, "survey", lambda *_: machine)
        stages = [{"until": "a"}, {"host": host}]
        return planner.cuts(path, stages=stages, workers={"token_file": tmp_path / "token"})

    assert cuts("a:1", found) and cuts("b:1", found) and cuts("a:1", other)
    assert not cuts("a:1", found)


@pytest.mark.parametrize("change", [{"name": "another"}, {"driver": "newer"}, {"memory": 1 << 30}])
def test_another_device_is_noticed(planner, path, monkeypatch, change):
    planner(path, devices=["cpu"] * 2)
    found = devices.find_devices("cpu")
    other = found._replace(devices=[found.devices[0]._replace(**change)])
    monkeypatch.setattr(devices, "find_devices", lambda _: other)
    assert planner.cuts(path, devices=["cpu"] * 2)


def test_measured_cuts_go_with_the_measurements(planner, path):
    planner(path, devices=["cpu"] * 2)
    planner(path, stages=TWO)
    shutil.rmtree(cache.folder("measurements"))
    assert planner.cuts(path, devices=["cpu"] * 2)
    assert not planner.cuts(path, stages=TWO)


def test_the_files_beside_a_decoder_are_read_and_warned_of_each_time(planner, tmp_path, caplog):
    path = write_decoder(tmp_path / "decoder", layers=2)
    assert planner(path, generate={}).text.end_tokens
    for file in set(path.parent.glob("*config.json")) | set(path.parent.glob("special*")):
        file.unlink()
    (path.parent / "config.json").write_text('{"head_dim": 16, "n_ctx": 32}')
    for _ in range(2):
        caplog.clear()
        plan = planner(path, generate={})
        assert (plan.text.end_tokens, plan.decoder.context) == ((), 32)
        assert "no file names an end token" in caplog.text
    assert not planner.has_cut
    assert planner.cuts(path, generate={"max_sequences": 3})


def test_a_python_stage_is_called_anew_while_the_model_is_not_cut_anew(planner, path, tmp_path):
    (tmp_path / "last.py").write_text("import names\ndef last(y): return {names.OUTPUT: y}")
    keys = {"stages": [*TWO, {"python": f"{tmp_path}/last.py:last"}], "sample": {"x": X}}
    for name in "first", "another":
        (tmp_path / "names.py").write_text(f"OUTPUT = {name!r}")
        assert planner(path, **keys).outputs[0].name == name
    assert not planner.has_cut


def test_python_is_noticed_in_a_file_of_the_same_size_and_time(start, tmp_path):
    (file := tmp_path / "last.py").write_text("N = 1\ndef last(x): return {'y': x * N}")
    before = file.stat()
    py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    file.write_text(file.read_text().replace("N = 1", "N = 2"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    pipeline = start({"stages": [{"python": f"{tmp_path}/last.py:last"}], "sample": {"x": X}})
    np.testing.assert_array_equal(pipeline.infer({"x": X})[0], 2 * X)


def test_a_pipeline_outlives_its_entries_and_leaves_them_as_they_were(start, planner, path):
    planner(path, stages=TWO)
    pipeline = start({"model": path, "stages": TWO})
    pipeline.load_params({"w": 2 * W})
    np.testing.assert_array_equal(weight_in(planner(path, stages=TWO)), W)
    assert not planner.has_cut
    for entry in cache.folder(memo.KIND).iterdir():
        os.truncate(entry, 10)
    shutil.rmtree(cache.folder(""))
    for pid in pids(pipeline):
        os.kill(pid, signal.SIGKILL)
    np.testing.assert_array_equal(pipeline.infer({"x": X})[0][:, :80], -2 * W)


def test_rows_that_a_new_model_mixes_are_refused_where_the_old_one_passed(start, model):
    head = "g (float[N,2] x) => (y) <float far = {1e30}>"
    start({"model": model(f"{head} {{ y = Neg(x) }}"), "batching": {}})
    body = "top = ReduceMax(x) over = Greater(top, far) y = Where(over, far, x)"
    for _ in range(2):
        with pytest.raises(ConfigError, match="ReduceMax"):
            start({"model": model(f"{head} {{ {body} }}"), "batching": {}})


_SECOND_STARTS = """
import json, numpy, sys
from stageline.pipeline import InputError, Pipeline

for config in json.loads(sys.argv[1]):
    with Pipeline.from_config(config) as pipeline:
        loaded = {"onnx", "onnx_ir", "ml_dtypes"} & set(sys.modules)
        for stage in pipeline.describe()["stages"]:
            maps = open(f"/proc/{stage['pids'][0]}/maps").read()
            assert "/onnxruntime/" in maps
            loaded |= {name for name in ("/onnx/", "/ml_dtypes/") if name in maps}
        assert not loaded, (config, loaded)
        if "name" in config:
            try:
                pipeline.infer({"a": [[1.0, 2.0]], "b": numpy.zeros((0, 3))})
            except InputError as error:
                print(error)
"""


def test_a_second_start_imports_no_onnx_and_still_has_its_guards(start, model, tmp_path):
    path = save(tmp_path / "whole.onnx", external=True)
    bundle = tmp_path / "bare.stageline"
    build(configure({"model": str(path)}), bundle, with_weights=False)
    joining = model("g (float[A,B] a, float[C,D] b) => (y) { y = Concat<axis=1>(a, b) }")
    state = {"tensors": {"h.*": "next_h.*"}}
    configs = [
        {"model": joining, "name": "guarded"},
        {"model": bundle, "batching": {}},
        {"model": write_growing(tmp_path / "growing.onnx"), "state": state},
        {
            "model": write_decoder(tmp_path / "decoder", "plain", layers=2),
            "stages": [{"until": cut(0)}, {}],
            "generate": {},
        },
    ]
    for config in configs:
        start(config).stop()
    command = [sys.executable, "-c", _SECOND_STARTS, json.dumps(configs, default=str)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "cannot join 'a', 'b'" in done.stdout
