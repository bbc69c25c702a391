import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stageline.pipeline import ConfigError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.config.keys import _HOMES
from stageline.pipeline.config.schema import schema


@pytest.fixture
def read(tmp_path):
    def configured(text, encoding="utf-8"):
        (tmp_path / "p.yaml").write_bytes(text.encode(encoding))
        return configure(tmp_path / "p.yaml")

    return configured


@pytest.fixture
def stage(read):
    return lambda text: read(f"model: m.onnx\nstages:\n  - {text}").line[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    text = "name: día\nmodel: m.onnx\ndevices: [cpu, cuda]\n"
    assert read(text.replace("\n", "\r\n"), encoding) == read(text)


def test_the_locale_does_not_matter(read, tmp_path):
    read("name: día\nmodel: m.onnx")
    script = (
        "from stageline.pipeline.config.configure import *; print(ascii(configure('p.yaml').name))"
    )
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=ascii_only)
    assert shown.decode().strip() == ascii("día")


@pytest.mark.parametrize("name", ["191", "010", "1.10", "1_0", "onnx::Conv_12", "no"])
def test_a_name_is_the_text_as_typed(stage, name):
    assert stage(f"until: {name}").until == stage(f"until: [{name}]").until == [name]


@pytest.mark.parametrize("off", ["off", "no", "false", '"off"', "False"])
def test_every_way_to_say_off(stage, off):
    assert stage(f"capture: {off}").capture is False


def test_devices_cores_and_durations_as_people_write_them(read, stage):
    devices = stage("device: [CUDA:1, cuda, Cpu, OpenCL:0, adreno]").device
    assert list(map(str, devices)) == ["cuda:1", "cuda:0", "cpu", "opencl:0", "adreno:0"]
    for text, cores in (
        ("0-2", (0, 1, 2)),
        ("0,2-3", (0, 2, 3)),
        ("[0-1, 4]", (0, 1, 4)),
        ("2", (2,)),
    ):
        assert stage(f"cores: {text}").cores == cores
    for text, seconds in ("30", 30), ("1.5 s", 1.5), ("500ms", 0.5), ("1e-3", 0.001), ("10m", 600):
        assert read(f"model: m\nload_timeout: {text}").load_timeout == seconds
    assert read("model: m\nqueue: {unread: 2 MiB}").queue.unread == 2 << 20


def test_paths_are_relative_to_the_file(read, tmp_path):
    assert read("model: my models/m.onnx").model == str(tmp_path / "my models/m.onnx")
    assert read("model: ~/m.onnx").model == str(Path.home() / "m.onnx")
    assert read("model: ~nobody-at-all/m.onnx").model == str(tmp_path / "~nobody-at-all/m.onnx")
    assert read("model: hf://a/b/m.onnx\nsample: s.npz").sample == tmp_path / "s.npz"


def test_a_space_may_be_left_out_before_a_bracket(read):
    assert read("model: m\nshapes: {data:[1,3]}").shapes == {"data": (1, 3)}


@pytest.mark.parametrize(
    ("home", "place"),
    [
        ("at the top level", "%s"),
        ("in an entry of `stages`", "stages: [{%s}]"),
        *(
            (f"under `{key}`", key + ": {%s}")
            for key in ("queue", "batching", "shutdown", "server")
        ),
    ],
)
def test_an_empty_key_counts_as_left_out(read, home, place):
    without = read("model: m\n" + place % "")
    editor = jsonschema.Draft202012Validator(schema())
    for key in _HOMES[home].model_fields.keys() - {"model", "stages", "generate"}:
        text = "model: m\n" + place % f"{key}: "
        config = read(text)
        assert dict(config) == dict(without) and editor.is_valid(yaml.safe_load(text))


def test_anchors_and_merges_work(read):
    line = read("model: m\nstages:\n - &a {threads: 3, name: a}\n - {name: b, <<: *a}").line
    assert [(stage.name, stage.threads) for stage in line] == [("a", 3), ("b", 3)]


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "p.yaml:1: expected keys .*found nothing"),
        ("- model: m", "p.yaml:1: expected keys .*found a list"),
        ("model: m\nstages:\n\t- {}", "p.yaml:3: .*tab"),
        ("name:\xa0n\nmodel: m", "p.yaml:2: .*no-break space"),
        ("```yaml\nmodel: m\n```", "p.yaml:1: .*Markdown"),
        ("model: m\nstages: [{host: b:1}]", "needs its token"),
        ("model: m\ncluster: {ray: local}", "neither `auto` nor"),
        ("model: m\ncluster: {ray: auto}\nstages: [{cores: 1}]", "Ray picks the cores"),
        ("model: m\nstages: [{resources: {a: 1}}]", "for the stages of a `cluster`"),
        ("model: m\nstages:", "p.yaml:2: stages: .*list; found nothing"),
        (
            "model: m\nqueue:\n  depth: 1\n  depth: 2",
            "p.yaml:4: 'depth' is already given on line 3",
        ),
        ("model: m\nstages:\n- devcie: cpu", r":3: stages\[0\].devcie: .*did you mean 'device'"),
        ("model: m\nqeueu:", ":2: qeueu: unknown key; did you mean 'queue'"),
        ("model: m\nworkers: {token_file: }", "token_file: expected the path of a file"),
        ("model: m\ndepth: 2", ":2: depth: unknown key; it belongs under `queue`"),
        ("model: m\ndevice: cpu", ":2: device: unknown key; .*`stages`.*'devices'"),
        ("model: m\nqueue: {depth: 0}", ":2: queue.depth: .*greater than or equal to 1"),
        ("model: m\nstages: [{threads: yes}]", "threads: .*integer"),
        ("model: m\nstages: [{precision: fp16}]", "precision: fp16 needs cuda, opencl or adreno"),
        ("model: m\nstages: [{device: opencl, precision: TF32}]", "tf32 needs cuda;"),
        ("model: m\nstages: [{device: opencl, precision: bf16}]", "bf16 needs cpu"),
        ("model: m\nstages: [{precision: int8}]", "precision: .*'fp32'"),
        ("model: m\ndevices: [cuda:x]", r"cpu, cuda\[:N\], opencl\[:N\] or adreno\[:N\]"),
        ("model: m\ndevices: [cuda:-1]", "is not a device"),
        ("model: m\nstages: [{cores: 3-0}]", "not a set of cores"),
        ("model: m\nstages: [{cores: []}]", "not a set of cores"),
        *((f"model: m\nload_timeout: {bad}", "not a duration") for bad in ("-1", ".nan", "soon")),
        ("model: m\nshutdown: {idle_timeout: 0}", "greater than 0"),
        ("model: m\nserver: {listen: 50051}", "not HOST:PORT"),
        ("model: m\nserver: {tls: {cert: c.pem}}", "server.tls.key: is missing"),
        ("model: m\nserver: {cert: c.pem}", "belongs under `server.tls`"),
        ("model: m\nstages: [{timeout: 0}]", "greater than 0"),
        ("model: m\nstages: [{name: a.b}]", "has a dot"),
        ("model: m\nstages:\n- name: a\n- name: a", ":4: .*two stages are named 'a'"),
        ("model: m\ndevices: [cpu]\nstages: [{}]", "not both"),
        ("devices: [cpu]", "give a `model`"),
        ("model: m\nstages: [{}, {model: n}]", "only for separate models"),
        ("stages: [{model: n}, {}]", "needs a `model`"),
        ("model: m\nstages: [{replicas: 0}]", "neither a count"),
        ("model: m\nstages: [{replicas: 999}]", "over 128 workers"),
        ("model: m\nstages: [{device: cpu, replicas: [cuda]}]", "lists the devices already"),
        ("stages: [{python: steps}]", "not FILE.py:NAME"),
        ("stages: [{python: s.py:f}]", "needs a `sample`"),
        ("stages: [{python: s.py:f, device: cuda}]", "runs on cpu"),
        ("model: m\nsample: s\nstages: [{}, {python: s.py:f}, {}]", "not within it"),
        ("model: m\nserver: {metrics: 127..0.1:0}", "not HOST:PORT"),
        ("stages: [{model: n, until: x}]", "only cuts a top-level"),
        pytest.param("a: &a [*a]", "over 40 levels", id="cycle"),
        pytest.param("[" * 100 + "]" * 100, "over 40 levels", id="deep"),
        pytest.param("[" * 1_000_000, "over 40 levels", id="very-deep"),
        pytest.param("[" + "1," * 400_000, "200,000 values", id="long"),
        pytest.param(f"a: &a {'x' * 500_000}\nb: [{'*a,' * 100_000}]", "8 MiB", id="long-aliases"),
        pytest.param(LAUGHS.replace("[x, x]", f"[{'~,' * 10_000}]"), "200,000", id="null-aliases"),
        pytest.param(LAUGHS, "200,000 values", id="aliases"),
        pytest.param("#" * (2 << 20), "over 1 MiB", id="large"),
    ],
)
def test_a_mistake_gets_its_place_and_the_remedy(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


def test_a_file_that_is_missing_or_not_text_is_named(read, tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*absent\.yaml"):
        configure(tmp_path / "absent.yaml")
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        read("name: día", "cp1252")
    with pytest.raises(ConfigError, match="is a model; give a YAML file"):
        configure("resnet.onnx")


KEYS = sorted({key for section in _HOMES.values() for key in section.model_fields})
WORDS = (
    "0 -1 1e999 .nan yes ~ cpu cuda:1 5m 1GiB 0-3 s.py:f unix:x a:1 &a *a !!binary <<: '' \"\\0\""
)
words = st.sampled_from(WORDS.split()) | st.text(max_size=4)


def nested(values):
    pairs = st.lists(st.tuples(st.sampled_from(KEYS), values).map(": ".join), max_size=3)
    return st.lists(values, max_size=3).map(", ".join).map("[{}]".format) | pairs.map(
        ", ".join
    ).map("{{{}}}".format)


@settings(
    derandomize=True, deadline=None, max_examples=600, suppress_health_check=list(HealthCheck)
)
@given(
    place=st.sampled_from(["{}", "stages: [{{{}}}]", "server: {{{}}}", "queue: {{{}}}"]),
    key=st.sampled_from(KEYS),
    value=st.recursive(words, nested, max_leaves=6),
    noise=st.just(b"") | st.binary(max_size=3),
)
def test_any_file_gives_a_configuration_or_a_message(tmp_path, place, key, value, noise):
    path = tmp_path / "p.yaml"
    path.write_bytes(f"model: m\n{place.format(f'{key}: {value}')}".encode() + noise)
    try:
        assert configure(path).line
    except ConfigError as error:
        assert str(error).startswith(str(path))
