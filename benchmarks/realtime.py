"""Thirty frames a second into two stages of 100 ms: the age of results, and deadlines met."""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks.rounds import use_two_cores
from benchmarks.served import serving
from stageline.client import Client
from stageline.common.calls import Calls
from stageline.pipeline import Pipeline

RATE, FRAMES, DEADLINE = 30, 150, 0.5
STAGE = "import time\ndef step(x):\n    time.sleep(0.1)\n    return {'x': x + 1}"


def camera(started: float) -> Iterator[dict[str, list[int]]]:
    for i in range(FRAMES):
        time.sleep(max(0, started + i / RATE - time.monotonic()))
        yield {"x": [i]}


def streamed(pipeline: Calls, latest: bool) -> str:
    started, times, ages = time.monotonic(), [], []
    for result in pipeline.stream(camera(started), latest=latest):
        if result[0] != result.index + 2:
            raise SystemExit("a result is not that of its frame")
        times.append(time.monotonic())
        ages.append(times[-1] - started - result.index / RATE)
    rate = (len(times) - 1) / (times[-1] - times[0])
    return f"{rate:.1f} results/s, the oldest {max(ages):.2f} s old"


def with_deadlines(pipeline: Calls) -> str:
    def is_in_time(frame: dict[str, list[int]]) -> bool:
        started = time.monotonic()
        with suppress(TimeoutError):
            if pipeline.infer(frame, timeout=DEADLINE)[0] != frame["x"][0] + 2:
                raise SystemExit("a result is not that of its frame")
            return time.monotonic() - started <= DEADLINE
        return False

    with ThreadPoolExecutor(RATE) as threads:
        return f"{sum(threads.map(is_in_time, camera(time.monotonic())))} of {FRAMES} in time"


def main() -> None:
    use_two_cores()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "step.py").write_text(STAGE)
        config = {"stages": [{"python": f"{folder}/step.py:step"}] * 2, "sample": {"x": [0]}}
        for where, pipeline in {
            "In one program": stack.enter_context(Pipeline.from_config(config)),
            "Over gRPC": stack.enter_context(Client(stack.enter_context(serving(config)))),
        }.items():
            print(where)
            print(f"  deadlines of {DEADLINE} s: {with_deadlines(pipeline)}")
            print(f"  latest=True:        {streamed(pipeline, latest=True)}")
            print(f"  a plain stream:     {streamed(pipeline, latest=False)}")


if __name__ == "__main__":
    main()
