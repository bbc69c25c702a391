"""The product as it is installed and shown to a newcomer."""

import re
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = "cli", "client", "common", "pipeline", "proto", "server"


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def loaded_by(statement):
    return set(python("-c", f"{statement}; import sys; print(*sys.modules)").split())


def test_the_client_loads_neither_onnx_nor_a_device_library():
    loaded = loaded_by("import stageline.client")
    assert "grpc" in loaded
    assert not loaded & {"onnx", "onnx_ir", "onnxruntime", "cupy", "pyopencl", "stageline.pipeline"}


def test_a_cpu_worker_loads_no_front_end():
    loaded = loaded_by("import stageline.pipeline.worker.main, stageline.pipeline.stages.cpu")
    assert not loaded & {"onnx", "grpc", "pydantic", "cupy", "pyopencl"}


@pytest.mark.parametrize("module", ["pipeline.pipeline", "cli.serve"])
def test_the_front_process_loads_onnx_only_when_it_needs_it(module):
    assert not loaded_by(f"import stageline.{module}") & {"onnx", "onnx_ir", "ml_dtypes"}


@pytest.mark.parametrize("module", ["pipeline.planner.cutting", "pipeline.stages.segments"])
def test_sympy_is_not_loaded_with_onnx_ir(module):
    loaded = loaded_by(f"import stageline.{module}")
    assert "onnx_ir" in loaded
    assert "sympy" not in loaded, "take `ir` from stageline.pipeline.graph.ir"


@pytest.mark.parametrize("first", ["sys", "sympy"])
def test_a_users_own_arithmetic_on_dimensions_still_works(first):
    script = f"""
import {first}, stageline.pipeline.graph.ir, onnx_ir
print((onnx_ir.SymbolicDim("max(n, 2)") + 1).evaluate({{"n": 5}}))
import sympy
print(issubclass(sympy.Max, sympy.Expr), onnx_ir.SymbolicDim(sympy.Symbol("n") * 2).value)
"""
    assert python("-c", script).split() == ["6", "True", "2*n"]


def test_the_wheel_holds_every_source_file(tmp_path):
    tree = tmp_path / "tree"
    for package in PACKAGES:
        shutil.copytree(
            ROOT / package, tree / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    sources = {f"stageline/{p.relative_to(tree)}" for p in tree.rglob("*") if p.is_file()}
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tree)
    python("-c", f"from setuptools.build_meta import *; build_wheel({str(tmp_path)!r})", cwd=tree)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("stageline/")} == sources


def test_each_folder_imports_only_those_above_it_in_the_architecture():
    page = (ROOT / "docs/architecture.md").read_text()
    layers = [
        tuple(each.split("/")) for each in re.findall(r"^\| `([\w/]+)(?:/|\.py)` ", page, re.M)
    ]
    imports = defaultdict(set)

    def layer(parts):
        return tuple(parts[: 2 if parts[0] == "pipeline" else 1])

    for folder in PACKAGES:
        for file in set((ROOT / folder).rglob("*.py")) - {ROOT / "pipeline/__init__.py"}:
            own = layer(file.relative_to(ROOT).with_suffix("").parts)
            for module, names in re.findall(r"from stageline\.(\S+) import (.+)", file.read_text()):
                imports[own] |= {layer([*module.split("."), name]) for name in names.split(", ")}
    for own, used in imports.items():
        assert used <= set(layers[: layers.index(own) + 1]), own
    assert imports["client",] == {("common",), ("proto",), ("client",)}
