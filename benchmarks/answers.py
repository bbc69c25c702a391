"""Times greedy answers to prompts that all come at once, from Stageline and from its peers."""

import json
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from benchmarks.peers import llama
from stageline.common.calls import Calls

Prompts = list[list[int]]

_TOKENS = range(1000, 49000)  # none of them is special to SmolLM2


class Answers(NamedTuple):
    """Moments on the clock that all processes share, and the tokens, if they can be had."""

    began: float
    first: float  # by when every answer had a token
    ended: float
    tokens: list[list[int]]


Contender = Callable[[Prompts, int], Answers]  # it takes the length of an answer too


def draw(sequences: int, length: int, seed: int) -> Prompts:
    shape = sequences, length
    return np.random.default_rng(seed).choice(_TOKENS, shape, replace=False).tolist()


def from_stageline(calls: Calls, prompts: Prompts, count: int) -> Answers:
    def answer(prompt: list[int]) -> Answers:
        began = time.monotonic()
        tokens = calls.generate(prompt, max_tokens=count, ignore_eos=True)
        ids, first = [next(tokens).id], time.monotonic()
        ids += (token.id for token in tokens)
        if len(ids) != count:
            raise SystemExit(f"an answer has {len(ids)} tokens, and should have {count}")
        return Answers(began, first, time.monotonic(), [ids])

    with ThreadPoolExecutor(len(prompts)) as threads:
        return _together([*threads.map(answer, prompts)])


def from_llama(command: Sequence, prompts: Prompts, count: int) -> Answers:
    prefill, decoding = llama.seconds(command, len(prompts), len(prompts[0]), count - 1)
    return Answers(0, prefill, prefill + decoding, [])


@contextmanager
def from_programs(*commands: list) -> Iterator[Contender]:
    """Programs that use peers/programs/decoding.py. They share the prompts evenly."""

    def answer(prompts: Prompts, count: int) -> Answers:
        share = len(prompts) // len(programs)
        for i, program in enumerate(programs):
            line = json.dumps([prompts[i * share : (i + 1) * share], count])
            print(line, file=program.stdin, flush=True)
        if not all(lines := [program.stdout.readline() for program in programs]):
            raise SystemExit(f"{commands[0][1]} failed")
        return _together([Answers(*json.loads(line)) for line in lines])

    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        programs = [stack.enter_context(subprocess.Popen(each, **pipes)) for each in commands]
        yield answer


def _together(parts: Sequence[Answers]) -> Answers:
    began, first, ended, tokens = zip(*parts, strict=True)
    return Answers(min(began), max(first), max(ended), [each for own in tokens for each in own])
