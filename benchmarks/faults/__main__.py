"""A real server under kills, pauses, reloads, cut links, overload and malformed messages."""

import argparse
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import workloads
from benchmarks.faults import jobs
from benchmarks.faults.answers import answers
from benchmarks.faults.hosts import on_hosts
from benchmarks.faults.kills import kills
from benchmarks.faults.malformed import malformed
from benchmarks.faults.overload import overload
from benchmarks.faults.reloads import reloads
from benchmarks.faults.restart import restart
from benchmarks.isolation import isolate
from benchmarks.rounds import use_two_cores
from examples.resnet import pretrained

# Each takes a folder, and the number of rounds.
PARTS = {
    "restart": lambda folder, n: restart(folder, workloads.minilm(128), rounds=n),
    "overload": lambda folder, n: overload(folder, workloads.resnet(18, folder), 5, rounds=n),
    "malformed": lambda folder, n: malformed(folder, 1000 * n),
    "kills": lambda folder, n: kills(folder, requests=100_000 * n, clients=32, faults=20 * n),
    "answers": lambda folder, n: answers(folder, total=100 * n, kills=2 * n),
    "reloads": lambda folder, n: reloads(folder, 10 * n),
    "remote-branches": lambda folder, n: on_hosts(folder, jobs.branches, n),
    "remote-sequences": lambda folder, n: on_hosts(folder, jobs.sequences, n),
    "remote-answers": lambda folder, n: on_hosts(folder, jobs.answers, n),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
options = parser.parse_args()
use_two_cores()
isolate(lambda: (workloads.minilm(128), pretrained(18)))
for name in options.only:
    with tempfile.TemporaryDirectory() as folder:
        figures = PARTS[name](Path(folder), options.rounds)
    table = Table(name, "")
    for figure, value in figures.items():
        table.add_row(figure, str(value))
    Console(width=120).print(table)
