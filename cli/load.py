"""The flags that say how `bench` and `profile` load a pipeline."""

from pathlib import Path
from typing import NamedTuple

from stageline.cli.target import Kind, sample_for
from stageline.common.calls import Calls
from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import Config
from stageline.pipeline.tools.load import count_workers, enough_for
from stageline.pipeline.tools.workload import Answers, Requests, Sequences, Workload

_PROMPT_TOKENS, _ANSWER_TOKENS = 32, 128
_SERVER_BATCH = 4  # a server may batch, so it is sent more at once than it needs if it does not


class LoadFlags(NamedTuple):
    """The flags that shape a workload. Each is None unless it was given."""

    sample_file: Path | None = None
    sequences: int | None = None
    prompt_tokens: int | None = None
    answer_tokens: int | None = None

    def check(self, kind: Kind) -> None:
        if self.sample_file and kind == "generate":
            raise ConfigError("--sample: a language model takes prompts, not arrays; remove this")
        if self.sequences and not kind:
            raise ConfigError(
                "--sequences: this pipeline has no `generate` or `state`; remove this"
            )
        if (self.prompt_tokens or self.answer_tokens) and kind != "generate":
            flag = "--prompt-tokens" if self.prompt_tokens else "--answer-tokens"
            raise ConfigError(f"{flag}: this pipeline has no `generate`; remove this")

    def workload(self, pipeline: Calls, config: Config | None) -> Workload:
        described = pipeline.describe()
        if limits := described.get("generate"):
            sequences = self.sequences or limits["max_sequences"]
            return Answers(sequences, *self._lengths(limits["max_context"]))
        request = sample_for(pipeline, config, self.sample_file)
        if limits := described.get("state"):
            most = limits["max_sequences"]
            if (count := self.sequences or min(most, enough_for(count_workers(pipeline)))) > most:
                raise ConfigError(
                    f"--sequences: give {most} at most, or raise `state.max_sequences`"
                )
            return Sequences(request, sequences=count)
        if not config:
            return Requests(request, _SERVER_BATCH)
        batchings = filter(None, [config.batching, *config.stage_batching.values()])
        return Requests(request, max((each.max_size for each in batchings), default=1))

    def _lengths(self, context: int) -> tuple[int, int]:
        """The tokens of a prompt and of an answer. Defaults are cut to fit the context."""
        room = context - self.answer_tokens if self.answer_tokens else context // 2
        prompt = self.prompt_tokens or max(1, min(_PROMPT_TOKENS, room))
        answer = self.answer_tokens or max(1, min(_ANSWER_TOKENS, context - prompt))
        if prompt + answer > context:
            raise ConfigError(
                f"prompts of {prompt:,} tokens and answers of {answer:,} are past the context of "
                f"{context:,}; lower --prompt-tokens or --answer-tokens, or raise "
                "`generate.max_context`"
            )
        return prompt, answer
