"""The manual's files, commands and snippets, as a reader would copy them."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

from stageline.cli.main import app
from stageline.pipeline.config.configure import configure
from stageline.pipeline.config.schema import schema
from tests.support.models import floats, write
from tests.support.serving import Server, stageline

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"

# It has MiniLM's inputs and output, and loads in no time.
TWIN = """g (int64[B,T] input_ids, int64[B,T] attention_mask, int64[B,T] token_type_ids)
    => (float[B,T,8] last_hidden_state) { a = Add(input_ids, attention_mask)
    b = Add(a, token_type_ids) c = Gather(words, b) last_hidden_state = Add(c, bias) }"""


def blocks(language, *pages):
    texts = ((ROOT / page).read_text() for page in pages or PAGES)
    return [b for text in texts for b in re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)]


def commands(*pages):
    """Without the synopses, which have [options]."""
    lines = "\n".join(blocks("(?:sh|console)", *pages)).splitlines()
    found = (re.match(r"(?:\$ )?stageline ([^>]*)", line) for line in lines)
    words = (shlex.split(match[1], comments=True) for match in found if match)
    return [each for each in words if not any(word.startswith("[") for word in each)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Of the README's file, in a folder that the snippets run in."""
    folder = tmp_path_factory.mktemp("docs")
    write(folder / "model.onnx", TWIN, words=floats(8000, 8), bias=floats(8))
    (text,) = (each for each in blocks("yaml", "README.md") if MINILM in each)
    config = yaml.safe_load(text.replace(MINILM, "model.onnx"))
    with closing(Server(folder, config)) as started:
        yield started.ready()


def test_every_link_leads_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            slugs = [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in titles]
            assert anchor in slugs, (page, file, anchor)


def test_every_yaml_file_is_accepted_by_the_reader_and_the_schema(tmp_path):
    shutil.copy(ROOT / "tests/pipeline/bundle/format1.stageline", tmp_path / "model.stageline")
    editor = jsonschema.Draft202012Validator(schema())
    for text in blocks("yaml") + [path.read_text() for path in ROOT.glob("examples/*.yaml")]:
        editor.validate(keys := yaml.safe_load(text))
        whole = text if keys.keys() & {"model", "stages"} else f"model: model.onnx\n{text}"
        (tmp_path / "pipeline.yaml").write_text(whole.replace("name: head", "name: last"))
        configure(tmp_path / "pipeline.yaml")
    for wrong in {"devcies": "cpu"}, {"devices": ["gpu"]}, {"queue": {"depth": 0}}:
        assert not editor.is_valid(wrong)


def test_every_command_has_the_flags_that_it_is_shown_with():
    group, shown = typer.main.get_command(app), commands()
    assert len(shown) > 10
    for name, *arguments in shown:
        if not name.startswith("-"):
            group.commands[name].make_context(name, arguments)


def test_the_readmes_commands_run(command, server, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(server.log.parent, tmp_path / "copy"))
    for words in commands("README.md"):
        if words[0] != "serve":  # which the fixture has run
            run = command if words[0] == "plan" else stageline  # for its short trials
            done = run(*(word.replace(MINILM, "model.onnx") for word in words))
            assert done.returncode == 0, (words, done.stderr)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/grpc.md"])
def test_snippets_run(server, page):
    script = "\n".join(blocks("python", page)).replace("127.0.0.1:50051", server.address)
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=server.log.parent
    )
    assert done.returncode == 0 and "(1, 4, 8)" in done.stdout, done.stderr


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl(server):
    (script,) = (each for each in blocks("sh", "docs/grpc.md") if "grpcurl" in each)
    script = script.replace("127.0.0.1:50051", server.address)
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0 and "last_hidden_state" in done.stdout, done.stderr
