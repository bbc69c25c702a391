"""SmolLM2-135M in 4 bits on two hosts of one core each, against llama.cpp over RPC.

Stageline has its default settings, and llama.cpp the best that a search finds. Prompts are 32
random tokens, and their time counts.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from rich.console import Console
from rich.table import Table

from benchmarks.answers import Answers, Contender, draw, from_llama, from_stageline
from benchmarks.isolation import isolate
from benchmarks.network import DELAYS, Network, network
from benchmarks.peers import llama
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workers import workers
from benchmarks.workloads import smollm
from stageline.pipeline import Pipeline

PROMPT = 32
TARGETS = {1: "1.1x or more", 16: "2x or more"}
OURS = "Stageline"
# Its own process is where ours is, or it computes the first layers, which spares it a link.
PEERS = {
    "servers": "llama.cpp, two RPC servers",
    "direct": "llama.cpp on one host, RPC to the other",
}
# The first of each is where the search starts.
CHOICES = {"first": [23, 15, 19, 27], "--ubatch-size": [512, 128], "--flash-attn": ["on", "off"]}


def llama_command(net: Network, servers: Sequence[str], peer: str, settings: dict) -> list:
    """`first` is the number of layers on the first host."""
    flags = {"--threads": 1} | settings
    first = flags.pop("first")
    if peer == "servers":
        flags |= {"--rpc": ",".join(servers), "--n-gpu-layers": llama.LAYERS}
        flags |= {"--tensor-split": f"{first},{llama.LAYERS - first}"}
    else:
        flags |= {"--rpc": servers[1], "--n-gpu-layers": llama.LAYERS - first}
    machine = net.front if peer == "servers" else net.hosts[0]
    return machine.command(llama.BENCH, *(word for flag in flags.items() for word in flag))


def tune(peers: Sequence[str], sequences: Sequence[int]) -> dict[tuple[str, int], dict]:
    """One setting after another, by short answers, and with no delay."""

    def seconds(peer: str, rows: int, settings: dict) -> float:
        command = llama_command(net, servers, peer, settings)
        return sum(llama.seconds(command, rows, PROMPT, max(16, 64 // rows)))

    found = {}
    with network() as net, ExitStack() as stack:
        servers = [stack.enter_context(llama.rpc_server(host)) for host in net.hosts]
        for peer, rows in ((peer, rows) for peer in peers for rows in sequences):
            best = {name: values[0] for name, values in CHOICES.items()}
            least = seconds(peer, rows, best)
            for name, value in ((name, v) for name, values in CHOICES.items() for v in values[1:]):
                if (took := seconds(peer, rows, best | {name: value})) < least:
                    best, least = best | {name: value}, took
            print(f"{PEERS[peer]}, {rows} sequences: {best}", file=sys.stderr)
            found[peer, rows] = best
    return found


def compare(
    contenders: dict[str, Contender], rows: int, count: int, rounds: int
) -> dict[str, list[Answers]]:
    seeds = {name: iter(range(1, rounds + 1)) for name in contenders}

    def run(name: str) -> Answers:
        return contenders[name](draw(rows, PROMPT, next(seeds[name])), count)

    contenders[OURS](draw(rows, PROMPT, 0), 3)  # llama.cpp warms itself up in every run
    return interleave({name: partial(run, name) for name in contenders}, rounds)


def measure(delay: float, tuned: dict[tuple[str, int], dict], count: int, rounds: int) -> Table:
    with network(delay=delay) as net, workers(net) as hosts, ExitStack() as stack:
        columns = "Sequences", "", "First token", "Tokens a second", "Stageline over it", "Target"
        table = Table(*columns, title=net.describe())
        config = hosts.hosting({"model": smollm(), "generate": {}, "stages": [{}, {}]})
        ours = partial(from_stageline, stack.enter_context(Pipeline.from_config(config)))
        servers = [stack.enter_context(llama.rpc_server(host)) for host in net.hosts]
        for rows in dict.fromkeys(rows for _, rows in tuned):
            peers = {
                peer: partial(from_llama, llama_command(net, servers, peer, settings))
                for (peer, own_rows), settings in tuned.items()
                if own_rows == rows
            }
            answers = compare({OURS: ours} | peers, rows, count, rounds)
            rates = {n: [rows * count / (a.ended - a.began) for a in answers[n]] for n in answers}
            for name, own in answers.items():
                table.add_row(
                    str(rows),
                    PEERS.get(name, name),
                    f"{statistics.median(each.first - each.began for each in own):.2f} s",
                    f"{statistics.median(rates[name]):.1f}",
                    "" if name == OURS else ratio(rates[OURS], rates[name]),
                    TARGETS.get(rows, "") if name == "servers" and not delay else "",
                )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--delays", type=float, nargs="+", default=DELAYS, help="ms, one way")
    parser.add_argument("--sequences", type=int, nargs="+", default=list(TARGETS))
    parser.add_argument("--peers", choices=PEERS, nargs="+", default=list(PEERS))
    parser.add_argument("--tokens", type=int, default=64, help="in an answer; 2 or more")
    options = parser.parse_args()
    use_two_cores()
    isolate(lambda: (smollm(), llama.install()))
    tuned = tune(options.peers, options.sequences)
    for delay in options.delays:
        Console(width=140).print(measure(delay, tuned, options.tokens, options.rounds))


if __name__ == "__main__":
    main()
