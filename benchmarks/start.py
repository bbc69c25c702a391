"""From a new interpreter to the first result: MiniLM in two CPU stages, against ONNX Runtime.

Each has started once before. Run this with the Python of a plain `pip install .`, whose modules are
compiled, as a checkout's may not be.
"""

import argparse
import statistics
import subprocess
import sys
import time
from functools import partial

from benchmarks.rounds import interleave, use_two_cores
from benchmarks.workloads import minilm

_REQUEST = """
import os, sys, numpy
ids = numpy.ones((1, 128), numpy.int64)
request = {"input_ids": ids, "attention_mask": ids, "token_type_ids": 0 * ids}
"""
SCRIPTS = {
    "Stageline": """
from stageline.pipeline import Pipeline
shapes = dict.fromkeys(request, [1, 128])
config = {"model": sys.argv[1], "devices": ["cpu", "cpu"], "shapes": shapes}
with Pipeline.from_config(config) as model:
    print(model.infer(request)[0].shape, flush=True)
""",
    "ONNX Runtime": """
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
model = onnxruntime.InferenceSession(sys.argv[1])
print(model.run(None, request)[0].shape, flush=True)
""",
}


def first_result(script: str, model: object) -> float:
    started, command = time.monotonic(), [sys.executable, "-c", _REQUEST + script, model]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        if process.stdout.readline() != "(1, 128, 384)\n":
            raise SystemExit("there was no result")
        return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    use_two_cores()
    starts = {name: partial(first_result, own, minilm(128).path) for name, own in SCRIPTS.items()}
    for start in starts.values():
        start()
    seconds = interleave(starts, parser.parse_args().rounds)
    seconds["More"] = [ours - theirs for ours, theirs in zip(*seconds.values(), strict=True)]
    for name, own in seconds.items():
        print(f"{name}: {statistics.median(own):.2f} s ({min(own):.2f}-{max(own):.2f})")


if __name__ == "__main__":
    main()
