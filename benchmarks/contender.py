"""One commit's side of `benchmarks.against`. It uses only what every release has documented."""

import pickle
import sys
from contextlib import ExitStack, suppress

from benchmarks.load import Load, streaming
from benchmarks.served import serving
from stageline.client import Client
from stageline.pipeline import Pipeline


def main() -> None:
    config, is_served, request, right = pickle.load(sys.stdin.buffer)
    with ExitStack() as stack, suppress(EOFError):
        enter, seconds = stack.enter_context, 0.5  # the first round warms it up
        calls = Client(enter(serving(config))) if is_served else Pipeline.from_config(config)
        load = Load(streaming(enter(calls), request), right)
        while True:
            pickle.dump((load.rate(seconds), load.latency(seconds)), sys.stdout.buffer)
            sys.stdout.flush()
            seconds = pickle.load(sys.stdin.buffer)


if __name__ == "__main__":
    main()
