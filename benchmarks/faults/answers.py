"""Clients check every token of a small language model, while its workers are killed at random."""

import os
import random
import signal
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path

from rich.console import Console
from rich.progress import track

from benchmarks.faults import decoder
from benchmarks.memory import status
from benchmarks.served import serving
from stageline.client import Client

_CLIENTS, _WORKERS = 16, 4
_GROWTH = 1.05  # of a process's resident memory, which an allocator's spare pages explain
_PATIENCE = 120  # seconds


def answers(folder: Path, total: int, kills: int) -> dict[str, object]:
    model = decoder.write_model(folder)
    questions = [*islice(decoder.questions(model), total)]
    config, chance = {"model": model, "generate": {}, "stages": decoder.STAGES}, random.Random(0)
    # None comes in the last tenth, so that there are no new workers at the end.
    moments = chance.sample(range(total * 9 // 10), kills)

    with ExitStack() as stack:
        client = stack.enter_context(Client(stack.enter_context(serving(config))))
        ask = partial(decoder.ask, client)
        threads = ThreadPoolExecutor(_CLIENTS)
        stack.callback(threads.shutdown, cancel_futures=True)
        list(threads.map(ask, questions[: max(total // 10, 2 * _CLIENTS)]))
        killed, calls = set[int](), deque[Future[list[int]]]()
        before, began = _usage(_workers(client, killed)), time.monotonic()
        for turn, question in enumerate(track(questions, "Answers", console=Console(stderr=True))):
            victim = chance.choice(_workers(client, killed)) if turn in moments else None
            calls.append(threads.submit(ask, question))
            if victim:
                time.sleep(chance.uniform(0, 0.02))  # or it would always be just after a step
                os.kill(victim, signal.SIGKILL)
                killed.add(victim)
            if len(calls) > 4 * _CLIENTS:  # so that the answers cannot run ahead of the kills
                calls.popleft().result()
        for call in calls:
            call.result()
        seconds, after = time.monotonic() - began, _usage(_workers(client, killed))

    figures = {
        "Answers, all right": total,
        "Tokens": sum(len(each.right) for each in questions),
        "Seconds": round(seconds),
        "Kills": len(killed),
    }
    grown = []
    for name, (memory, files) in before.items():
        later, open_later = after[name]
        figures[name] = f"{memory >> 20} to {later >> 20} MiB, {files} to {open_later} descriptors"
        grown += [name] * (later > memory * _GROWTH or open_later > files)
    assert not grown, f"{grown} grew: {figures}"
    return figures


def _workers(client: Client, killed: set[int]) -> list[int]:
    """Once all that were killed have been replaced."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        pids = [pid for stage in client.describe()["stages"] for pid in stage["pids"]]
        if len(pids) == _WORKERS and killed.isdisjoint(pids):
            return pids
        time.sleep(0.02)
    raise TimeoutError("a worker was not replaced")


def _usage(workers: list[int]) -> dict[str, tuple[int, int]]:
    """The resident bytes and the descriptors of the workers and of their parent."""
    server = Path(f"/proc/{workers[0]}/stat").read_text().rpartition(")")[2].split()[1]
    named = {"Server": server} | {f"Worker {i}": pid for i, pid in enumerate(workers)}
    return {
        name: (status(pid, "VmRSS"), len([*Path(f"/proc/{pid}/fd").iterdir()]))
        for name, pid in named.items()
    }
