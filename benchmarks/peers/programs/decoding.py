"""The loop of a program that decodes: a line of JSON asks for answers, and another gives them."""

import json
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np


def serve(prepare: Callable[[np.ndarray, int], Iterator[np.ndarray]]) -> None:
    """`prepare` takes prompts and a count, and is not timed. Its steps give a token for each."""
    for line in sys.stdin:
        prompts, count = json.loads(line)
        steps = prepare(np.array(prompts), count)
        began, tokens = time.monotonic(), [next(steps).tolist()]
        first = time.monotonic()
        tokens += (step.tolist() for step in steps)
        times = [began, first, time.monotonic()]
        print(json.dumps([*times, np.transpose(tokens).tolist()]), flush=True)
