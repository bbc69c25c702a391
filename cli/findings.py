"""What `plan` has found, as a table, as JSON and as a configuration."""

from collections.abc import Sequence
from itertools import chain, groupby, permutations
from pathlib import Path
from typing import Any

from stageline.cli import planfile
from stageline.cli.page import Ranking
from stageline.cli.terminal import duration, out, table
from stageline.pipeline.partition.network import Ends
from stageline.pipeline.partition.prediction import Goal, Layout, StageLayout
from stageline.pipeline.partition.schedule import depths
from stageline.pipeline.planner.cutting import show_bytes
from stageline.pipeline.tools.candidates import Shortlist
from stageline.pipeline.tools.padding import Padding
from stageline.pipeline.tools.pieces import Piece
from stageline.pipeline.tools.pools import is_divisible
from stageline.pipeline.tools.proposal import Proposal
from stageline.pipeline.tools.subject import Subject
from stageline.pipeline.tools.trial import Candidate
from stageline.pipeline.tools.workload import Answers

_COLUMNS = "Predicted", "Measured", "Memory", "Resident"


class Findings:
    """The outcome of a trial."""

    def __init__(
        self,
        subject: Subject,
        goal: Goal,
        shortlist: Shortlist,
        candidates: Sequence[Candidate],
        padding: Padding | None,
    ) -> None:
        self._subject, self._goal, self._plain = subject, goal, shortlist.plain
        self._bound, self._network = shortlist.lower_bound, shortlist.network
        self._candidates, self._winner = candidates, candidates[0]
        self._padding = padding

    def as_json(self) -> dict[str, Any]:
        layouts = [
            {
                "layout": _name(candidate.proposal),
                "plain": candidate.proposal in self._plain,
                "config": planfile.as_json(candidate.keys),
                "predicted": candidate.proposal.seconds,
                "measured": None if candidate.failure else candidate.seconds,
                "predicted_memory": round(candidate.proposal.memory),
                "resident_memory": candidate.resident,
                "failure": candidate.failure or None,
            }
            for candidate in self._candidates
        ]
        links = [
            {
                "from": ends[0] and str(ends[0]),
                "to": ends[1] and str(ends[1]),
                "relayed": ends not in self._network.links,
                "delay": self._network.latency(ends, 0.0),
                "bytes_per_second": 1 / self._network.period(ends, 1.0),
            }
            for ends in permutations(dict.fromkeys(chain(*self._network.links)), 2)
        ]
        report = {"goal": self._goal, "lower_bound": self._bound, "layouts": layouts}
        pad = self._padding
        tried = pad and {"on": pad.pays, "gain": pad.gain or None, "failure": pad.failure or None}
        return report | {"links": links, "pad": tried}

    def ranking(self) -> Ranking:
        rows, left_out = [], []
        for candidate in self._candidates:
            proposal = candidate.proposal
            if candidate.failure:
                left_out.append(f"Left out {_name(proposal)}: {candidate.failure}")
            else:
                speeds = map(self._speed, (proposal.seconds, candidate.seconds))
                memory = map(show_bytes, (proposal.memory, candidate.resident))
                rows.append([_name(proposal), *speeds, *memory])
        if self._padding and self._padding.failure:
            left_out.append(f"Left out `pad`: {self._padding.failure}")
        layouts = (layout for each in self._candidates for layout in each.proposal.layouts)
        hops = dict.fromkeys(ends for layout in layouts for ends in layout.hops)
        links = map(self._link, filter(self._network.route, hops))
        return Ranking(_COLUMNS, rows, [*links, *left_out, *self._conclusions()])

    def show(self) -> None:
        columns, (winner, *others), notes = self.ranking()
        rows = table("Layout", numbers=columns)
        rows.add_row(*winner, style="bold")
        for row in others:
            rows.add_row(*row)
        out.print(rows)
        for line in notes:
            out.print(line)

    def as_yaml(self, folder: Path) -> str:
        """The winner's configuration. Line breaks in names are dropped from its comments."""
        notes = [
            f"{len(stage.nodes)} node{'s' * (len(stage.nodes) > 1)}, "
            f"about {show_bytes(stage.layout.memory)} in each worker" * bool(stage.nodes)
            for stage in self._winner.proposal.stages
        ]
        lines = ("".join(filter(str.isprintable, line)) for line in self._conclusions())
        heading = "".join(f"# {line}\n" for line in lines)
        return heading + planfile.render(self._winner.keys, notes, folder)

    def _conclusions(self) -> list[str]:
        winner, load = self._winner, self._subject.load
        times = winner.proposal.seconds, winner.seconds, self._bound
        predicted, measured, bound = map(self._speed, times)
        lines = [
            f"Best for {self._goal}: {_name(winner.proposal)}.",
            f"Predicted {predicted} and measured {measured}, which is "
            f"{self._bound / winner.seconds:.0%} as fast as the bound of {bound}.",
        ]
        if isinstance(load, Answers):
            what = f"Tokens a second {load.fullness}"
            what = "Times between the tokens of one sequence" if self._goal == "latency" else what
            lines.append(f"{what}: {load}. Memory counts a full cache.")
        may_split = any(is_divisible(unit.stages) for unit in self._subject.units)
        if may_split and not winner.proposal.is_split:
            lines.append("Splitting does not pay here, so the model is one stage.")
        if (pad := self._padding) and not pad.failure:
            verdict = "is on" if pad.pays else "stays off"
            lines.append(
                f"`pad` {verdict}: it gives {pad.gain:.2f}x on requests of unlike lengths."
            )
        return lines

    def _link(self, ends: Ends) -> str:
        origin, target = (site or "here" for site in ends)
        delay, rate = self._network.latency(ends, 0.0), 1 / self._network.period(ends, 1.0)
        how = "" if ends in self._network.links else ", relayed"
        return f"From {origin} to {target}: {duration(delay)}, {show_bytes(rate)}/s{how}."

    def _speed(self, seconds: float) -> str:
        return duration(seconds) if self._goal == "latency" else f"{1 / seconds:,.1f}/s"


def _name(proposal: Proposal) -> str:
    """Such as "cuda:0 > 2 x cpu, 4 threads, batch 16", or "(cuda:0 | cpu) > cpu" for branches."""
    names, depth = [], depths(proposal.sources)
    for piece, layout in zip(proposal.pieces, proposal.layouts, strict=True):
        line, notes = _line(piece, layout, len(proposal.config.line) > 1), _notes(piece, layout)
        if len(depth) == 1:
            return ", ".join([line, *notes])
        names.append(line + f" [{', '.join(notes)}]" * bool(notes))
    levels = groupby(sorted(range(len(names)), key=depth.__getitem__), key=depth.__getitem__)
    beside = ([names[i] for i in own] for _, own in levels)
    return " > ".join(f"({' | '.join(own)})" if len(own) > 1 else own[0] for own in beside)


def _line(piece: Piece, layout: Layout, with_names: bool) -> str:
    names = [stage.config.name for stage in piece.stages]
    if not piece.unit.model:
        return f"{layout.workers} x {names[0]}".removeprefix("1 x ")
    labels = [
        f"{stage.name} on " * with_names + (f"{stage.provider.name} on " if stage.provider else "")
        for stage in (each.config for each in piece.stages)
    ]
    labels += [""] * len(layout.stages)
    return " > ".join(label + _workers(s) for label, s in zip(labels, layout.stages, strict=False))


def _workers(stage: StageLayout) -> str:
    return " + ".join(
        f"{stage.devices.count(each)} x {each}".removeprefix("1 x ")
        + f"@{each.site}" * bool(each.site)
        for each in dict.fromkeys(stage.devices)
    )


def _notes(piece: Piece, layout: Layout) -> list[str]:
    threads, batch = layout.setting
    notes = [f"{threads} threads"] * (threads > 1)
    notes += [f"batch {batch}"] * (batch > 1 and bool(piece.unit.model))
    return notes + sorted({stage.precision for stage in layout.stages} - {"fp32"})
