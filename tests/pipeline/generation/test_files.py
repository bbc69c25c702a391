import json
import subprocess
import sys

import pytest
from huggingface_hub import constants

from stageline.common.errors import ConfigError, Unavailable
from stageline.pipeline.generation.files import find_files
from tests.pipeline.core.test_hub import COMMIT, cache, served  # noqa: F401
from tests.support.vocabularies import EOS, byte_level, unigram

ON_THE_HUB = "hf://o/r/onnx/model.onnx"


def as_bytes(content):
    return content if isinstance(content, bytes) else json.dumps(content).encode()


def find(folder, files, model="model.onnx", tokenizer=None):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return find_files(str(folder / model), tokenizer and str(folder / tokenizer))


def test_the_builders_files(tmp_path):
    model = {"context_length": 64, "eos_token_id": [9, 7], "decoder": {"head_size": 16}}
    files = {
        "tokenizer.json": unigram(),
        "genai_config.json": {"model": model},
        "chat_template.jinja": b"new",
        "tokenizer_config.json": {"chat_template": "old", "eos_token": "</s>", "pad_token": None},
    }
    text, context, head_size = find(tmp_path, files)
    assert (context, head_size, text.template, text.end_tokens) == (64, 16, "new", (EOS, 7, 9))
    assert text.special_tokens == {"eos_token": "</s>"}


def test_the_end_tokens_id_is_looked_up_once_for_each_tokenizer_and_token(tmp_path, monkeypatch):
    def ends(tokenizer, token):
        files = {"tokenizer.json": tokenizer, "tokenizer_config.json": {"eos_token": token}}
        return find(tmp_path, files).text.end_tokens

    renamed = json.loads(json.dumps(unigram()).replace("</s>", "<//>"))
    for _ in range(2):
        assert ends(unigram(), "</s>") == ends(renamed, "<//>") == (EOS,)
        assert ends(unigram(), "<//>") == ends(renamed, "</s>") == ()
        monkeypatch.setattr("stageline.pipeline.generation.files._id_of", lambda *_: pytest.fail())


def test_files_in_the_folder_above(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "chat"}]
    sizes = {"max_position_embeddings": 32, "hidden_size": 24, "num_attention_heads": 3}
    files = {
        "tokenizer.json": byte_level(),
        "config.json": sizes | {"eos_token_id": 5, "head_dim": None},
        "onnx/generation_config.json": {"eos_token_id": [6]},
        "tokenizer_config.json": {"chat_template": named, "add_bos_token": True},
        "special_tokens_map.json": {"bos_token": {"content": "<s>"}},
    }
    text, context, head_size = find(tmp_path, files, "onnx/model.onnx")
    assert (context, head_size, text.template, text.end_tokens) == (32, 8, "chat", (5, 6))
    assert text.tokenizer == str(tmp_path / "tokenizer.json")
    assert text.special_tokens == {"bos_token": "<s>"}


def test_a_given_tokenizer_brings_its_own_template_and_the_model_keeps_its_sizes(tmp_path):
    files = {
        "chat_template.jinja": b"the model's",
        "config.json": {"text_config": {"n_positions": 8, "head_dim": 4}},
        "other/words.json": byte_level(),
        "other/tokenizer_config.json": {"chat_template": "its own"},
        "other/config.json": {"n_positions": 99},
    }
    text, context, head_size = find(tmp_path, files, tokenizer="other/words.json")
    assert (context, head_size, text.template) == (8, 4, "its own")


def test_an_added_end_token_has_the_id_that_the_library_gives_it(tmp_path):
    described = unigram()
    described["added_tokens"].append(described["added_tokens"][0] | {"content": "<end>"})
    files = {"tokenizer.json": described, "tokenizer_config.json": {"eos_token": "<end>"}}
    assert find(tmp_path, files).text.end_tokens == (len(described["model"]["vocab"]),)


def test_a_tokenizer_alone_will_do_with_a_warning(tmp_path, caplog):
    text, context, head_size = find(tmp_path, {"tokenizer.json": byte_level()})
    assert (context, head_size, text.template, text.end_tokens) == (0, 0, "", ())
    assert "no file names an end token" in caplog.text


@pytest.mark.parametrize("given", [None, "absent.json", "."])
def test_a_missing_tokenizer_is_refused(tmp_path, given):
    with pytest.raises(ConfigError, match=r"`generate\.tokenizer`"):
        find(tmp_path, {}, "onnx/model.onnx", given)


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("config.json", b"{", "export it again"),
        ("config.json", [], "export it again"),
        ("generation_config.json", {"eos_token_id": "2"}, "must be an integer"),
        ("tokenizer_config.json", {"chat_template": [3]}, "named templates"),
        ("chat_template.jinja", b"\xff", "export it again"),
        ("tokenizer.json", {"model": {}}, "export it again"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, remedy):
    files = {"tokenizer.json": byte_level(), "special_tokens_map.json": {"eos_token": "</s>"}}
    with pytest.raises(ConfigError, match=f"{name}.*{remedy}"):
        find(tmp_path, files | {name: content})


@pytest.fixture
def repository(served):  # noqa: F811
    files = {"tokenizer.json": byte_level(), "generation_config.json": {"eos_token_id": 5}}
    served.update({f"/o/r/resolve/main/{name}": as_bytes(each) for name, each in files.items()})
    return served


def test_files_on_the_hub_are_found_again_offline(repository, monkeypatch):
    found = find_files(ON_THE_HUB, None)
    assert found.text.end_tokens == (5,)
    assert found.text.tokenizer.endswith(f"{COMMIT}/tokenizer.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_files(ON_THE_HUB, None) == found


def test_a_hub_that_fails_does_not_pass_for_one_without_the_file(repository, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the library backs off between tries
    repository["/o/r/resolve/main/chat_template.jinja"] = 503
    with pytest.raises(Unavailable, match=r"chat_template\.jinja"):
        find_files(ON_THE_HUB, None)


def test_a_pipeline_that_does_not_generate_imports_no_library_for_text():
    script = (
        "import sys, stageline.pipeline.pipeline, stageline.pipeline.generation.files;"
        "sys.exit(sorted({'tokenizers', 'jinja2'} & sys.modules.keys()) or 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
