"""No command loses a file."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from safetensors.numpy import save_file

from stageline.cli import build, plan, profile, run
from stageline.cli.load import LoadFlags
from stageline.cli.outfile import check_outputs
from stageline.cli.planfile import Flags
from stageline.cli.stamp import HTML, YAML, check_unedited, stamped
from stageline.cli.target import Endpoint
from stageline.pipeline import ConfigError
from tests.support.models import floats, parse

FILES = "p.yaml m.onnx m.data s.npz w.safetensors steps.py helper.py words/list.txt token cert key"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A configuration that reads `FILES`, in the working directory."""
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    np.savez("s.npz", x=floats(1, 64))
    np.save("x.npy", floats(1, 64))
    save_file({"w": floats(64, 64)}, "w.safetensors")
    Path("words").mkdir()
    for name in "helper.py", "words/__init__.py", "words/list.txt", "token", "cert", "key":
        Path(name).write_text("# kept")
    Path("steps.py").write_text("import helper, words\ndef same(y): return {'z': y}")
    Path("p.yaml").write_text(
        "{model: m.onnx, sample: s.npz, weights: w.safetensors,"
        " stages: [{}, {python: 'steps.py:same'}],"
        " server: {token_file: token, tls: {cert: cert, key: key}}}"
    )


def run_into(folder, where="p.yaml", token_file=None):
    return run.main(Endpoint(where, token_file, None, None, None), [Path("x.npy")], folder, False)


def plan_into(output, html=None, force=False, sample=None, source="m.onnx"):
    flags = Flags(sample_file=sample)
    plan.main(source, "cpu", None, flags, "latency", [], output, html, False, force)


COMMANDS = {
    "x.npz": lambda path: run_into(path.parent),
    "trace.json": lambda path: profile.main(Path("p.yaml"), 0.01, LoadFlags(), path, None, False),
    "page.html": lambda path: profile.main(Path("p.yaml"), 0.01, LoadFlags(), None, path, False),
    "new.yaml": lambda path: plan_into(path, force=True, source="p.yaml"),
    "a.stageline": lambda path: build.main(Path("p.yaml"), path, True, False),
    "b.safetensors": lambda _: build.main(Path("p.yaml"), Path("b.stageline"), False, False),
}


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("output", COMMANDS)
def test_no_command_replaces_what_its_configuration_reads(project, output, link):
    for name in FILES.split():
        link(name, output)
        with pytest.raises(ConfigError, match=f"would overwrite {output}, .* reads as .*{name};"):
            COMMANDS[output](Path(output))
        Path(output).unlink()


def test_run_keeps_the_sample_and_the_token_but_replaces_old_results(project):
    Path("s.npz").rename("x.npz")
    Path("p.yaml").write_text("{model: m.onnx, sample: x.npz}")
    for arguments in (), ("grpc://unix:nobody", Path("x.npz")):
        with pytest.raises(ConfigError, match=r"x\.npy would overwrite x\.npz, .* reads;"):
            run_into(Path(), *arguments)
    Path("p.yaml").write_text("model: m.onnx")
    assert run_into(Path()) == 0 and list(np.load("x.npz")) == ["y"]


def test_a_bundle_is_not_built_over_itself(project):
    bundle = Path("old.stageline")
    shutil.copy(Path(__file__).parents[1] / "pipeline/bundle/format1.stageline", bundle)
    Path("p.yaml").write_text("model: old.stageline")
    for source in bundle, Path("p.yaml"):
        with pytest.raises(ConfigError, match=r"-o would overwrite old\.stageline"):
            build.main(source, bundle, True, False)


def test_two_outputs_cannot_be_one_file(tmp_path):
    (tmp_path / "link").symlink_to("new")
    with pytest.raises(ConfigError, match="--trace and --html would both give"):
        check_outputs([("--trace", tmp_path / "new"), ("--html", tmp_path / "link")], [])


def test_plan_replaces_only_its_own_unedited_files_unless_forced(project, monkeypatch):
    output, written = Path("p.yaml"), Path("p.yaml").read_text()
    for arguments in [output], [Path("new.yaml"), output]:
        with pytest.raises(ConfigError, match=r"p\.yaml was not written by `plan`.*--force"):
            plan_into(*arguments)
    assert output.read_text() == written
    plan_into(output, force=True)
    assert yaml.safe_load(output.read_text())["model"] == "m.onnx"

    def edit_while_it_measures(*arguments, find=plan.find_layouts):
        output.write_text(output.read_text() + "name: mine\n")
        return find(*arguments)

    monkeypatch.setattr(plan, "find_layouts", edit_while_it_measures)
    with pytest.raises(ConfigError, match="--force"):
        plan_into(output)
    assert yaml.safe_load(output.read_text())["name"] == "mine"


@pytest.mark.parametrize("name", ["m.onnx", "m.data", "s.npz"])
def test_not_even_force_replaces_what_plan_reads(project, name):
    with pytest.raises(ConfigError, match="--html would overwrite"):
        plan_into(Path("new.yaml"), Path(name), force=True, sample=Path("s.npz"))


@pytest.mark.parametrize("comment", [YAML, HTML])
def test_any_edit_breaks_the_stamp(tmp_path, comment):
    path, text = tmp_path / "file", stamped("name: día\nmodel: m\n\n", comment)
    for unedited in text, text.replace("\n", "\r\n"), "":
        path.write_bytes(unedited.encode())
        check_unedited(path, comment)
    for edited in f"# mine\n{text}", f"{text}a: 1\n", f"{text}a: 1", text.replace(": m", ": n"):
        path.write_bytes(edited.encode())
        with pytest.raises(ConfigError, match="edited since"):
            check_unedited(path, comment)
