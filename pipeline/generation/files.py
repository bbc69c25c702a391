"""What the files that come with a language model say of it, in Hugging Face's conventions."""

import json
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stageline.common.errors import ConfigError
from stageline.pipeline.core.fingerprint import SourceFile
from stageline.pipeline.core.hub import fetch, find_near
from stageline.pipeline.core.memo import remember
from stageline.pipeline.core.state import TextFormat

_Folder = tuple[str, str]  # a source, and a folder relative to the one that it is in

log = logging.getLogger(__name__)


class ModelFiles(NamedTuple):
    """What a language model's graph does not tell."""

    text: TextFormat
    context: int  # the most tokens that it is made for, or 0 if nothing says
    head_size: int  # or 0


class _Settings(NamedTuple):
    """An object in a JSON file. That of an absent file is empty."""

    path: Path | None
    values: Mapping[str, Any]

    def section(self, key: str) -> "_Settings":
        found = self.values.get(key)
        return _Settings(self.path, found if isinstance(found, dict) else {})

    def size(self, *keys: str) -> int:
        """The first of them that is a positive integer, or 0."""
        return next((n for n in map(self.values.get, keys) if type(n) is int and n > 0), 0)

    def ids(self, key: str) -> list[int]:
        found = self.values.get(key)
        listed = found if isinstance(found, list) else [] if found is None else [found]
        if not all(type(each) is int for each in listed):
            raise _damaged(self.path, f"`{key}` must be an integer or a list of them")
        return [each for each in listed if each >= 0]  # some write -1 for none


def find_files(model_source: str, tokenizer: str | None) -> ModelFiles:
    """Read the files beside a model and its tokenizer, each a path or a name on the hub."""
    path, folder = _find_tokenizer(model_source, tokenizer)
    folders = list(dict.fromkeys([(model_source, "."), folder]))
    config = _settings(folders, "config.json")
    language = config.section("text_config")  # of a model that also takes images or sound
    genai = _settings(folders, "genai_config.json").section("model")
    generation = _settings(folders, "generation_config.json")

    folders.reverse()  # on text, the files beside the tokenizer come first
    template = next(filter(None, map(_template, folders)), "")
    special = _special_tokens(_settings(folders, "special_tokens_map.json"))
    special |= _special_tokens(_settings(folders, "tokenizer_config.json"))
    ends = {id for each in (generation, genai, config, language) for id in each.ids("eos_token_id")}
    if token := special.get("eos_token"):
        end = remember(("token id", token), partial(_id_of, token, path), [SourceFile(path)])
        ends |= set() if end is None else {end}
    if not ends:
        log.warning(
            "no file names an end token for %s, so its answers end only at their length or at a "
            "stop string; put its generation_config.json beside it",
            model_source,
        )

    lengths = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx"
    return ModelFiles(
        TextFormat(str(path), template, special, tuple(sorted(ends))),
        genai.size("context_length") or config.size(*lengths) or language.size(*lengths),
        genai.section("decoder").size("head_size") or _head_size(config) or _head_size(language),
    )


def read_text(path: Path) -> str:
    """A text file that came with a model. Raises ConfigError."""
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise _damaged(path, error) from error
    if text.startswith("version https://git-lfs"):
        raise ConfigError(f"{path} is only a pointer to the file; run `git lfs pull`")
    return text


def _damaged(path: Path | None, reason: object) -> ConfigError:
    return ConfigError(f"cannot read {path} ({reason}); repair it, or download or export it again")


def _find_tokenizer(model: str, given: str | None) -> tuple[Path, _Folder]:
    if given is not None:
        if not (path := fetch(given)).is_file():
            raise ConfigError(
                f"`generate.tokenizer` must name a tokenizer.json; {given} is no file"
            )
        return path.absolute(), (given, ".")
    for folder in ".", "..":
        if found := find_near(model, f"{folder}/tokenizer.json"):
            return found, (model, folder)
    raise ConfigError(
        f"there is no tokenizer.json beside {model} or in the folder above; put the model's own "
        "there, or set `generate.tokenizer` to its path or to hf://OWNER/REPOSITORY/tokenizer.json"
    )


def _find(folders: Sequence[_Folder], name: str) -> Path | None:
    found = (find_near(source, f"{folder}/{name}") for source, folder in folders)
    return next(filter(None, found), None)


def _settings(folders: Sequence[_Folder], name: str) -> _Settings:
    path = _find(folders, name)
    return _Settings(path, _read_object(path) if path else {})


def _read_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON: {error}") from error
    if not isinstance(values, dict):
        raise _damaged(path, "it holds no JSON object")
    return values


def _special_tokens(settings: _Settings) -> dict[str, str]:
    named = {key: value for key, value in settings.values.items() if key.endswith("_token")}
    named |= settings.section("extra_special_tokens").values
    spelled = {key: v.get("content") if isinstance(v, dict) else v for key, v in named.items()}
    return {key: token for key, token in spelled.items() if token and isinstance(token, str)}


def _id_of(token: str, path: Path) -> int | None:
    """The library is asked, since it numbers added tokens anew, whatever ids the file gives."""
    from tokenizers import Tokenizer

    described = _read_object(path)
    try:
        if "merges" in described["model"]:
            described["model"]["merges"] = []  # they take most of the time, and change no id
        return Tokenizer.from_str(json.dumps(described)).compile().token_to_id(token)
    except (ValueError, LookupError, TypeError) as error:
        raise _damaged(path, f"it is no tokenizer.json: {error}") from error


def _template(folder: _Folder) -> str:
    if path := _find([folder], "chat_template.jinja"):
        return read_text(path)
    described = _settings([folder], "tokenizer_config.json")
    template = described.values.get("chat_template") or ""
    if isinstance(template, list) and all(isinstance(each, dict) for each in template):
        template = {str(each.get("name")): each.get("template") for each in template}
    if isinstance(template, dict):  # the others are for tools or documents
        template = template.get("default", "")
    if not isinstance(template, str):
        raise _damaged(described.path, "`chat_template` must be text or a list of named templates")
    return template


def _head_size(config: _Settings) -> int:
    width = config.size("hidden_size", "n_embd", "d_model")
    heads = config.size("num_attention_heads", "n_head", "n_heads")
    return config.size("head_dim") or (width // heads if heads else 0)
