"""The figures as Markdown and as a chart."""

import platform
import statistics
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.peers.contest import COPIES, ECHO, LOCAL, OURS, PEERS, QUEUES, UNSHARED, Figures
from benchmarks.peers.venvs import PEERS as PACKAGES
from benchmarks.rounds import ratio
from stageline.pipeline.stages import cpu

_BEST = "the best peer"
_PAIRS = (OURS, _BEST), (UNSHARED, _BEST), (OURS, ECHO), (OURS, COPIES), (LOCAL, QUEUES)
_COLOURS = {"Stageline": "#1f6fb2", "mosec": "#d9822b", "Triton": "#5b9a3c"}


def markdown(contests: Sequence[Figures], rounds: int) -> str:
    names = dict.fromkeys(name for each in contests for name in each.rates)
    figures = [["", *(each.name for each in contests)], ["---"] * (1 + len(contests))]
    figures += [[name, *(_cell(each, name) for each in contests)] for name in names]
    ratios = [["Work", "Of", "Over", "Rate", "Latency"], ["---"] * 5]
    for each in contests:
        rates, latencies = _with_best(each.rates, max), _with_best(each.latencies, min)
        for ours, theirs in _PAIRS:
            if ours in rates and theirs in rates:
                latency = ratio(latencies[ours], latencies[theirs]) if theirs in latencies else ""
                ratios.append([each.name, ours, theirs, ratio(rates[ours], rates[theirs]), latency])
    libraries = [f"{name} {version(name)}" for name in ("onnxruntime", "grpcio")]
    libraries += [PACKAGES[name][0].replace("==", " ") for name in ("mosec", "triton")]
    method = (
        f"{rounds} rounds on two cores of an {cpu.probe()[0].name}, with "
        f"Python {platform.python_version()},\n{', '.join(libraries)}."
    )
    tables = ("\n".join(f"| {' | '.join(row)} |" for row in rows) for rows in (figures, ratios))
    return "\n\n".join([*tables, method])


def draw(contests: Sequence[Figures], path: Path) -> None:
    figure = Figure((13, 7), layout="constrained")
    for each, (bars, curves) in zip(contests, figure.subplots(2, len(contests)).T, strict=True):
        rates = {name: own for name, own in each.rates.items() if name not in (LOCAL, QUEUES)}
        medians = np.array([statistics.median(own) for own in rates.values()])
        spread = np.abs(np.array([(min(own), max(own)) for own in rates.values()]).T - medians)
        bars.barh(list(rates), medians, xerr=spread, color=list(map(_colour, rates)))
        bars.set(title=each.name, xlabel="Requests per second")
        bars.invert_yaxis()
        for name, curve in each.curves.items():
            low, high = 1000 * np.array([np.percentile(own, [50, 95]) for own in curve.values()]).T
            style = ":" if "batched" in name else "-"
            curves.plot(list(curve), low, style, marker="o", color=_colour(name), label=name)
            curves.fill_between(list(curve), low, high, color=_colour(name), alpha=0.1, linewidth=0)
        curves.set(xlabel="Offered requests per second", ylabel="Median to 95%, ms", yscale="log")
        curves.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=90)


def _cell(figures: Figures, name: str) -> str:
    if name not in figures.rates:
        return ""
    rates, latencies = figures.rates[name], figures.latencies.get(name)
    digits = int(max(rates) < 100)
    middle, low, high = (f"{each(rates):,.{digits}f}" for each in (statistics.median, min, max))
    latency = f", {1000 * statistics.median(latencies):.2f} ms" if latencies else ""
    return f"{middle}/s ({low}-{high}){latency}"


def _with_best(figures: dict[str, list[float]], best: Callable) -> dict[str, list[float]]:
    peers = [figures[name] for name in PEERS if name in figures]
    return figures | {_BEST: best(peers, key=statistics.median)}


def _colour(name: str) -> str:
    return _COLOURS.get(name.partition(",")[0], "#999999")
