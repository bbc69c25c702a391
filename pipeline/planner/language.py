"""Settles how a language model is driven, from its graph, the files beside it and `generate`."""

from dataclasses import replace

from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import GenerateConfig
from stageline.pipeline.core.state import Decoder, TextFormat
from stageline.pipeline.generation.files import find_files
from stageline.pipeline.graph.decoder import find_decoder
from stageline.pipeline.graph.model import Model


def describe_decoder(model: Model, config: GenerateConfig) -> tuple[Decoder, TextFormat]:
    decoder = find_decoder(model)
    files = find_files(model.source, config.tokenizer)
    cache = [replace(each, head_size=each.head_size or files.head_size) for each in decoder.cache]
    if unknown := [each.past for each in cache if not each.head_size]:
        raise ConfigError(
            f"model {model.source}: nothing gives the head size of its cache {unknown[0]!r}; "
            "put the export's genai_config.json or config.json beside it"
        )
    context = min(filter(None, [decoder.context, files.context]), default=0)
    decoder = replace(decoder, cache=tuple(cache), context=context)
    check_context(decoder, config)
    return decoder, files.text


def check_context(decoder: Decoder, config: GenerateConfig) -> None:
    if 0 < decoder.context < config.context(decoder):
        raise ConfigError(
            f"generate.max_context: {config.max_context:,} is more than the {decoder.context:,} "
            "tokens that the model is made for; lower it"
        )
