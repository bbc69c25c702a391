"""`generate`, on the caller's thread: from a question to token ids, and from those to text."""

import copy
import secrets
import time
from collections.abc import Callable, Generator, Iterator

from stageline.common.errors import InputError, PipelineStopped, StagelineError
from stageline.common.generation import Question, Token
from stageline.common.waiting import Wait
from stageline.pipeline.generation.detokenizer import Detokenizer
from stageline.pipeline.generation.scheduler import Sequence
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.generation import Generation, OnLogits
from stageline.pipeline.runtime.version import Outdated, Version
from stageline.pipeline.stages.step import Sampling


def generate(
    engine: Engine,
    question: Question,
    wait: Wait,
    on_logits: OnLogits | None = None,
    owner: object = None,
    on_prompt: Callable[[int], None] = lambda _: None,
) -> Generator[Token, None, None]:
    """Check the question and submit it. Closing the generator cancels it, as does `wait`'s end.

    The generator keeps `owner` from being collected. `on_prompt` gets the prompt's count of tokens.
    """

    def wake(_: object) -> None:
        wait.wake()

    def submit(generation: Generation, version: Version) -> Detokenizer:
        assert version.tokenizer
        prompt = generation.progress.tokens
        on_prompt(len(prompt))
        detokenizer = Detokenizer(version.tokenizer, prompt, question.stop, question.ignore_eos)
        engine.submit(generation, version)
        return detokenizer

    def prepare() -> tuple[Generation, Version]:
        with engine.refusals:
            engine.check_open()
            sequence = _sequence(version := engine.version, question)
        generation = Generation(
            inputs=(),
            on_answer=wake,
            on_accept=wake,
            on_refusal=wake,
            on_token=wait.wake,
            on_logits=on_logits,
            deadline=wait.deadline,
            progress=sequence,
        )
        return generation, version

    def tokens(_: object) -> Generator[Token, None, None]:
        generation, version = prepare()
        try:
            detokenizer = submit(generation, version)
            yield Token(0, "")  # only a generator that has started can clean up
            while not _is_admitted(engine, generation, wait):
                generation, version = prepare()
                detokenizer = submit(generation, version)
            yield from _read(generation, detokenizer, wait)
        finally:
            if generation.answer is None and not generation.refusal:
                engine.cancel(generation)

    next(started := tokens(owner))
    return started


def _sequence(version: Version, question: Question) -> Sequence:
    plan, settings, tokenizer = version.plan, version.config.generate, version.tokenizer
    if not (plan.decoder and plan.text and tokenizer and settings):
        raise InputError("this pipeline is no language model; if it is, configure `generate: {}`")
    context, vocabulary = settings.context(plan.decoder), plan.decoder.vocabulary
    prompt = tokenizer.encode(question, context)
    limit = len(prompt) + question.max_tokens if question.max_tokens else context
    if len(prompt) >= context:
        raise InputError(
            f"the prompt has {len(prompt):,} tokens, which leaves no room for an answer in a "
            f"context of {context:,}; shorten it, or raise `generate.max_context`"
        )
    if limit > context:
        raise InputError(
            f"a prompt of {len(prompt):,} tokens and max_tokens={question.max_tokens:,} are past "
            f"the context of {context:,}; ask for {context - len(prompt):,} at most, or raise "
            "`generate.max_context`"
        )
    if (unknown := max(prompt)) >= vocabulary:
        raise InputError(
            f"the model has no token id {unknown}; its vocabulary is 0 to {vocabulary - 1}, so use "
            "the tokenizer that it was made with"
        )
    seed = secrets.randbits(63) if question.seed is None else question.seed
    sampling = Sampling(question.temperature, question.top_p, question.top_k, seed)
    return Sequence(
        list(prompt), limit, sampling, () if question.ignore_eos else plan.text.end_tokens
    )


def _is_admitted(engine: Engine, generation: Generation, wait: Wait) -> bool:
    """False if it has to be made again, for the version after a reload. Raises other refusals."""

    def is_decided() -> bool:
        return bool(generation.id or generation.refusal)

    if not wait.until(is_decided):
        engine.withdraw(generation)
        wait.past_the_end(is_decided)
    if generation.refusal and not isinstance(generation.refusal, Outdated):
        with engine.refusals:
            raise copy.copy(generation.refusal)
    return not generation.refusal


def _read(generation: Generation, detokenizer: Detokenizer, wait: Wait) -> Iterator[Token]:
    unread = generation.progress.unread

    def is_over() -> bool:
        return generation.answer is not None

    while wait.until(lambda: unread or is_over()):
        if not unread:
            if isinstance(generation.answer, PipelineStopped) and time.monotonic() > wait.deadline:
                break
            assert isinstance(generation.answer, StagelineError)
            raise copy.copy(generation.answer)
        assert generation.loop
        id, reason = unread.popleft()
        piece, stopped = detokenizer.add(id, last=bool(reason))
        if stopped:
            generation.loop.post(generation.cut_short)
        if stopped or reason:
            wait.past_the_end(is_over)
            yield Token(id, piece, "stop" if stopped else reason)
            return
        if generation.progress.paused:
            generation.loop.post(lambda: None)  # any event has the scheduler look at it again
        yield Token(id, piece)
    raise TimeoutError(f"request {generation.id} was not finished in time, and is cancelled")
