"""Settles how a language model is driven, from its graph, the files beside it and `generate`."""

from dataclasses import replace

from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import GenerateConfig
from stageline.pipeline.core.state import Decoder, TextFormat
from stageline.pipeline.generation.files import find_files


def describe_decoder(
    found: Decoder, source: str, config: GenerateConfig
) -> tuple[Decoder, TextFormat]:
    """`found` is what the graph of the model at `source` tells."""
    files = find_files(source, config.tokenizer)
    cache = [replace(each, head_size=each.head_size or files.head_size) for each in found.cache]
    if unknown := [each.past for each in cache if not each.head_size]:
        raise ConfigError(
            f"model {source}: nothing gives the head size of its cache {unknown[0]!r}; "
            "put the export's genai_config.json or config.json beside it"
        )
    context = min(filter(None, [found.context, files.context]), default=0)
    decoder = replace(found, cache=tuple(cache), context=context)
    check_context(decoder, config)
    return decoder, files.text


def check_context(decoder: Decoder, config: GenerateConfig) -> None:
    if 0 < decoder.context < config.context(decoder):
        raise ConfigError(
            f"generate.max_context: {config.max_context:,} is more than the {decoder.context:,} "
            "tokens that the model is made for; lower it"
        )
