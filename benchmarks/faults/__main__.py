"""A real server under kills, pauses, overload and malformed messages."""

import argparse
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import workloads
from benchmarks.faults.answers import answers
from benchmarks.faults.kills import kills
from benchmarks.faults.malformed import malformed
from benchmarks.faults.overload import overload
from benchmarks.faults.restart import restart
from benchmarks.rounds import use_two_cores

PARTS = {
    "restart": lambda folder: restart(folder, workloads.minilm(128), rounds=10),
    "overload": lambda folder: overload(folder, workloads.resnet(18, folder), 10, rounds=5),
    "malformed": lambda folder: malformed(folder, 10_000),
    "kills": lambda folder: kills(folder, requests=1_000_000, clients=32, faults=200),
    "answers": lambda folder: answers(folder, total=1000, kills=20),
    "remote-answers": lambda folder: answers(folder, total=1000, kills=20, remote=True),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
use_two_cores()
for name in parser.parse_args().only:
    with tempfile.TemporaryDirectory() as folder:
        figures = PARTS[name](Path(folder))
    table = Table(name, "")
    for figure, value in figures.items():
        table.add_row(figure, str(value))
    Console(width=120).print(table)
