"""Tiny models written as text, and the unsplit reference that they are checked against."""

import numpy as np
import onnx

from stageline.pipeline.core.ort import open_session

HEADER = (
    '<ir_version: 9, opset_import: ["": {}, "com.microsoft": 1, "com.example": 1, "local": 1]>\n'
)


def parse(text, *, opset=17, **weights):
    model = onnx.parser.parse_model(HEADER.format(opset) + text)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def write(path, text, **options):
    onnx.save(parse(text, **options), path)
    return path


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def reference(path, feeds):
    return open_session(str(path)).run(None, feeds)


def assert_same(actual, expected, tolerance=1e-5):
    """The same types and shapes, and values within `tolerance` of the largest."""
    assert len(actual) == len(expected)
    for ours, right in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (right.dtype, right.shape)
        if right.dtype.kind == "f":
            largest = np.abs(right[np.isfinite(right)]).max(initial=0)
            np.testing.assert_allclose(ours, right, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(ours, right)


def chain_config(folder, *, cut):
    """x*5, +2+3, *4, -5, as four models or as one that is cut."""
    steps = [
        "{y} = Mul({x}, five)",
        "t = Add({x}, two) {y} = Add(t, three)",
        "{y} = Mul({x}, four)",
        "{y} = Sub({x}, five)",
    ]
    weights = "<float two = {2}, float three = {3}, float four = {4}, float five = {5}>"
    head = f"chain (float[3,3] x) => (float[3,3] y) {weights}"
    devices = [["cuda", "opencl", "cpu"]] * 2 + ["cpu"] * 2
    if cut:
        names = "xabcy"
        body = " ".join(step.format(x=names[i], y=names[i + 1]) for i, step in enumerate(steps))
        stages = [{"device": device, "until": names[i + 1]} for i, device in enumerate(devices)]
        return {
            "model": str(write(folder / "chain.onnx", f"{head} {{ {body} }}")),
            "stages": stages,
        }
    paths = [
        write(folder / f"step{i}.onnx", f"{head} {{ {step.format(x='x', y='y')} }}")
        for i, step in enumerate(steps)
    ]
    return {"stages": [{"model": str(p), "device": d} for p, d in zip(paths, devices, strict=True)]}


def lookup_config(folder, **keys):
    """Two stages that give 10 * (i + 1). The second fails unless 0 <= i < 999."""
    path = write(
        folder / "lookup.onnx",
        "lookup (int64[N] i) => (float[N] y) <int64 one = {1}>"
        "{ next = Add(i, one) y = Gather(table, next) }",
        table=np.arange(1000, dtype=np.float32) * 10,
    )
    stages = [{"name": "add", "until": "next"}, {"name": "look"}]
    return {"model": str(path), "stages": stages, **keys}


CRASH, HANG, ERROR = 777_001, 777_002, 777_003

_TRICKY = f"""
import os, time
from pathlib import Path

HERE = Path(__file__).parent
if (HERE / "unloadable").exists():
    raise RuntimeError("the device is gone")


def tricky(x):
    with (HERE / "ran").open("a") as log:
        print(*x, file=log)
    if (HERE / "crash-once").exists():
        (HERE / "crash-once").unlink()
        os._exit(3)
    if {CRASH} in x or (HERE / "doomed").exists():
        os.kill(os.getpid(), 9)
    if {HANG} in x:
        time.sleep(1000)
    if {ERROR} in x:
        raise ValueError("no")
    time.sleep(float((HERE / "pace").read_text()))
    return {{"y": 2 * x}}
"""


def tricky_config(folder, pace=0, stage=(), **keys):
    """Doubles x, between two stages that pass it on. Values, and files beside it, make it fail."""
    (folder / "tricky.py").write_text(_TRICKY)
    (folder / "pace").write_text(str(pace))
    passing = "g (int64[N] {0}) => (int64[N] {1}) {{ {1} = Identity({0}) }}"
    stages = [
        {"name": "before", "model": str(write(folder / "a.onnx", passing.format("x", "a")))},
        {"name": "tricky", "python": f"{folder}/tricky.py:tricky", "inputs": {"x": "before.a"}},
        {"name": "after", "model": str(write(folder / "b.onnx", passing.format("y", "z")))},
    ]
    stages[1].update(stage)
    return {"stages": stages, "sample": {"x": [1, 2]}, **keys}


def ran(folder):
    """The values that the tricky stage has begun to run."""
    return list(map(int, (folder / "ran").read_text().split()))
