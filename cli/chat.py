"""`stageline chat`."""

import re
import sys
from collections.abc import Generator
from contextlib import suppress

from stageline.cli.target import Endpoint, opened
from stageline.cli.terminal import err
from stageline.common.calls import Calls
from stageline.common.errors import ConfigError, InputError, StageError
from stageline.common.generation import Message, Token

# With these a model could move the cursor, or give the terminal commands. Tab and newline pass.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ROLES = ("user", "assistant")


class Conversation:
    """The turns so far, of which each is a question and its answer."""

    def __init__(self, pipeline: Calls) -> None:
        described = pipeline.describe()
        if "generate" not in described:
            raise ConfigError(
                f"pipeline {described['name']!r} does not generate text; "
                "if its model is a language model, add `generate: {}` to its configuration"
            )
        self.has_template: bool = described["generate"]["chat"]
        self._context: int = described["generate"]["max_context"]
        self._pipeline = pipeline
        self._turns: list[tuple[str, str]] = []

    def answer(self, question: str) -> None:
        """Print the answer as it comes. What was printed counts as said, even after Ctrl-C."""
        kept = self._turns
        while True:
            try:
                tokens = self._pipeline.generate(self._prompt(kept, question))
            except InputError:
                if not kept:  # the question itself is at fault, so nothing is dropped for it
                    raise
            else:
                self._keep(kept)
                said = self._print(question, tokens)
                if said[-1].finish_reason != "length":
                    return
                # Only the pipeline can count a prompt's tokens, so a lack of room shows this late.
                if not kept or len(said) >= self._context // 4:
                    _note(f"The answer ends here: the context of {self._context:,} tokens is full.")
                    return
                self._turns.pop()
            kept = kept[(len(kept) + 1) // 2 :]  # half, so that the next turns have room too

    def _keep(self, kept: list[tuple[str, str]]) -> None:
        if dropped := len(self._turns) - len(kept):
            turns = f"{dropped} turns" if dropped > 1 else "turn"
            _note(f"The conversation has outgrown the context. Without its oldest {turns}:")
        self._turns = kept.copy()

    def _print(self, question: str, tokens: Generator[Token, None, None]) -> list[Token]:
        said: list[Token] = []
        try:
            for token in tokens:
                said.append(token)
                print(_printable(token.text), end="", flush=True)
        finally:
            tokens.close()
            if said:
                self._turns.append((question, "".join(token.text for token in said)))
            print(flush=True)
        return said

    def _prompt(self, turns: list[tuple[str, str]], question: str) -> str | list[dict[str, str]]:
        if not self.has_template:
            return "".join(f"{asked}{answer}\n" for asked, answer in turns) + question
        said = [*(text for turn in turns for text in turn), question]
        return [Message(_ROLES[i % 2], text)._asdict() for i, text in enumerate(said)]


def main(target: Endpoint, prompt: str | None) -> None:
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.buffer.read().decode(errors="replace").removesuffix("\n")
    if prompt == "":
        raise InputError("the prompt is empty; give some text with --prompt, or pipe it in")
    with opened(target) as (pipeline, _):
        conversation = Conversation(pipeline)
        if prompt is None:
            _talk(conversation)
        else:
            conversation.answer(prompt)


def _talk(conversation: Conversation) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and history)
    if not conversation.has_template:
        _note("This model has no chat template, so it continues what you type.")
    _note("Ctrl-C stops an answer, and Ctrl-D leaves.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if (question := input("> ")).strip():
                try:
                    with suppress(KeyboardInterrupt):
                        conversation.answer(question)
                except (InputError, StageError) as error:
                    err.print(f"error: {_printable(str(error))}", style="red")
    print()


def _printable(text: str) -> str:
    encoding = sys.stdout.encoding
    return _CONTROLS.sub("", text).encode(encoding, errors="replace").decode(encoding)


def _note(text: str) -> None:
    err.print(text, style="dim")
