"""Tensors of bytes, wherever text can go."""

import base64
from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http

from stageline.pipeline import ConfigError, InputError
from stageline.pipeline.core.arrayfile import read_arrays, write_arrays
from tests.support.serving import Server, build, write_config

DATA = [b"\xff\xd8 no UTF-8\0\0", b""]
FLIPPED = [each[::-1] for each in DATA]
ENCODED = [base64.b64encode(each).decode() for each in DATA]
STEPS = """
def copy(image, name):
    assert all(type(each) is bytes for each in image) and type(name.item()) is str
    return {"raw": list(image), "label": name}

def flip(raw):
    return {"flipped": [each[::-1] for each in raw]}
"""


def config_in(folder):
    (folder / "steps.py").write_text(STEPS)
    return {
        "name": "flip",
        "stages": [
            {"name": name, "python": f"{folder}/steps.py:{name}"} for name in ("copy", "flip")
        ],
        "outputs": {"flipped": "flip.flipped", "label": "copy.label"},
        "sample": {"image": [b"\0\xff\0"], "name": "a"},
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    with closing(Server(folder, config_in(folder) | {"server": {"http": "127.0.0.1:0"}})) as own:
        yield own.ready()


def check(pipeline):
    described = pipeline.describe()
    types = [each["dtype"] for each in described["inputs"] + described["outputs"]]
    assert types == ["bytes", "str", "bytes", "str"]
    request = {"image": DATA, "name": "é"}
    for result in pipeline.infer(request), *pipeline.stream([request] * 2):
        assert [each.tolist() for each in result] == [FLIPPED, "é"]
    assert pipeline.infer({"image": [], "name": ""})[0].tolist() == []
    for image, problem in (["text"], "must be bytes"), (np.array([b"a", "b"], object), "str among"):
        with pytest.raises(InputError, match=problem):
            pipeline.infer({"image": image, "name": ""})
    with pytest.raises(InputError, match="must be str"):
        pipeline.infer({"image": DATA, "name": b"a"})


def test_bytes_pass_whole_from_a_bundle_to_a_host_and_back(start, serve_worker, tmp_path):
    build(write_config(tmp_path, config_in(tmp_path)), bundle := tmp_path / "flip.stageline")
    check(
        start(serve_worker("--allow-python").hosting({"model": str(bundle), "stages": [{}, {}]}, 1))
    )


def test_bytes_pass_whole_over_grpc(server):
    check(client := server.client())
    large = np.random.default_rng(0).bytes(3 << 20)
    assert client.infer({"image": [large], "name": ""})[0][0] == large[::-1]


@pytest.mark.parametrize("module", [triton, triton_http])
def test_a_triton_clients_bytes_are_text_only_where_the_input_is(server, module):
    address = server.address if module is triton else server.url.removeprefix("http://")
    image, name = module.InferInput("image", [2], "BYTES"), module.InferInput("name", [1], "BYTES")
    image.set_data_from_numpy(np.array(DATA, object))
    with module.InferenceServerClient(address) as client:
        name.set_data_from_numpy(np.array(["é".encode()], object))
        assert client.infer("flip", [image, name]).as_numpy("flipped").tolist() == FLIPPED
        name.set_data_from_numpy(np.array([b"\xff"], object))
        with pytest.raises(Exception, match=r"input 'name'.*utf-8"):
            client.infer("flip", [image, name])


def test_json_carries_bytes_as_base64(server):
    flipped = [base64.b64encode(each).decode() for each in FLIPPED]
    answer = server.http("/infer", {"image": ENCODED, "name": "é"})
    assert answer == (200, {"flipped": flipped, "label": "é"})
    inputs = [
        {"name": "image", "datatype": "BYTES", "shape": [2], "data": ENCODED},
        {"name": "name", "datatype": "BYTES", "shape": [1], "data": ["é"]},
    ]
    _, body = server.http("/v2/models/flip/infer", {"inputs": inputs})
    assert [each["data"] for each in body["outputs"]] == [flipped, ["é"]]
    status, body = server.http("/infer", {"image": ["no base64!"], "name": ""})
    assert status == 400 and "base64" in str(body)


@pytest.mark.parametrize("data", [DATA, [b"a\0b", b"c"], b"scalar\0"])
def test_files_of_arrays_keep_bytes_whole(tmp_path, data):
    write_arrays(tmp_path / "a.npz", {"x": np.array(data, object)})
    assert read_arrays(tmp_path / "a.npz", ["x"])["x"].tolist() == data


def test_a_damaged_binary_in_yaml_is_refused_with_its_line(start, tmp_path):
    (path := tmp_path / "p.yaml").write_text("model: m.onnx\nsample: {x: !!binary abc}")
    with pytest.raises(ConfigError, match=r"p.yaml:2: `!!binary` takes base64"):
        start(path)
