"""Finds the layouts of a whole pipeline that are worth running for real."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

from stageline.common.errors import ConfigError
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.graph.graph import all_reads
from stageline.pipeline.partition.arrangement import Arranger
from stageline.pipeline.partition.network import Network
from stageline.pipeline.partition.prediction import Goal, Layout, Predictor
from stageline.pipeline.planner.devices import Machines
from stageline.pipeline.planner.network import measure_network
from stageline.pipeline.probe.process import ProbeProcess
from stageline.pipeline.tools.overheads import measure_overheads
from stageline.pipeline.tools.pieces import ModelPieces, Piece, Terms, function_piece
from stageline.pipeline.tools.pools import MAX_DEVICES, DeviceSlot
from stageline.pipeline.tools.proposal import Proposal
from stageline.pipeline.tools.subject import Subject

_FAVOURITES = 3

log = logging.getLogger(__name__)


class Shortlist(NamedTuple):
    """What the cost model recommends, before any layout runs."""

    proposals: list[Proposal]
    unbatched: list[Proposal]  # for when batching that `plan` has added is refused
    plain: list[Proposal]  # these are in both
    lower_bound: float
    network: Network


def find_layouts(
    subject: Subject, slots: Sequence[DeviceSlot], goal: Goal, lower: Sequence[Precision]
) -> Shortlist:
    """`lower` are the precisions that may be used besides fp32."""
    if len(slots) > MAX_DEVICES:
        raise ConfigError(
            f"{len(slots)} devices are too many to search; the limit is {MAX_DEVICES}"
        )
    machines = Machines()
    placed = (each for unit in subject.units for stage in unit.stages for each in stage.replicas)
    devices = [*(slot.device for slot in slots), *(each.device for each in placed)]
    room = {device: machines.info(device).memory for device in devices}
    overheads = measure_overheads()
    network = measure_network(permutations([None, *dict.fromkeys(d.site for d in room)], 2))
    terms = Terms(subject.config, slots, lower, machines, Predictor(overheads, network, goal))
    divisions = [
        (pieces, Arranger(_sources(subject, pieces), terms.predictor, room))
        for pieces in _divide(subject, terms)
    ]

    def rank(options: Callable[[Piece], Sequence[Layout]], among: slice) -> list[Proposal]:
        found = (
            Proposal(subject.config, pieces, arranger.sources, layouts, seconds / subject.results)
            for pieces, arranger in divisions[among]
            for layouts, seconds in arranger.arrange([*map(options, pieces)])
        )
        return sorted(found, key=lambda proposal: proposal.seconds)

    def shortlist(options: Callable[[Piece], Sequence[Layout]]) -> list[Proposal]:
        """The favourites and the plain ones. The best split and branches may be underrated."""
        in_line, branched = rank(options, slice(1)), rank(options, slice(1, None))
        split = [each for each in in_line if each.is_split]
        best = sorted([*in_line, *branched], key=lambda proposal: proposal.seconds)
        return [*dict.fromkeys([*best[:_FAVOURITES], *split[:1], *branched[:1], *plain])]

    log.info("searching")
    plain = [*rank(lambda piece: piece.plain, slice(1)), *rank(_as_written, slice(1))]
    if not (proposals := shortlist(lambda piece: piece.best_first)):
        raise ConfigError("the models do not fit in the devices' memory together; add devices")
    bound = min(
        arranger.lower_bound([p.best_first for p in pieces], [p.lower_bound for p in pieces])
        for pieces, arranger in divisions
    )
    return Shortlist(proposals, shortlist(_unbatched), plain, bound / subject.results, network)


def _divide(subject: Subject, terms: Terms) -> Iterator[tuple[Piece, ...]]:
    """The pipeline's pieces as it is written, and then with those of one in branches."""
    config, pieces, branches = subject.config, list[Piece](), []
    may_fork = terms.predictor.goal == "latency" and not (config.generate or config.rebalance)
    with ProbeProcess(config.load_timeout) as probe:
        for unit in subject.units:
            if not unit.model:
                pieces.append(function_piece(unit, terms, probe))
                continue
            model = ModelPieces(unit, terms, probe)
            for piece in model.in_line():
                forks = model.in_branches(piece) if may_fork else ()
                branches += [(len(pieces), parts) for parts in forks]
                pieces.append(piece)
    yield tuple(pieces)
    for i, parts in branches:
        if all(part.best_first for part in parts):
            yield *pieces[:i], *parts, *pieces[i + 1 :]


def _sources(subject: Subject, pieces: Sequence[Piece]) -> tuple[frozenset[int], ...]:
    """For each piece, those that it has to wait for."""
    sources = []
    for i, piece in enumerate(pieces):
        units = [subject.units[each] for each in piece.unit.sources]
        writers = {value.producer() for value in all_reads(piece.row)}
        earlier = enumerate(pieces[:i])
        sources.append(frozenset(j for j, p in earlier if p.unit in units or writers & {*p.row}))
    return tuple(sources)


def _as_written(piece: Piece) -> list[Layout]:
    """The one nearest to what a start would choose, if the devices allow that."""
    devices = [tuple(each.device for each in stage.replicas) for stage in piece.stages]
    threads = max(each.threads for stage in piece.stages for each in stage.replicas)
    same = [e for e in _unbatched(piece) if [stage.devices for stage in e.stages] == devices]
    return sorted(same, key=lambda each: abs(each.setting.threads - threads))[:1]


def _unbatched(piece: Piece) -> list[Layout]:
    """With no larger batches than are written."""
    least = min((layout.setting.batch for layout in piece.best_first), default=1)
    return [layout for layout in piece.best_first if layout.setting.batch == least]
