"""The graph of a Plan's stages, and the machines that they are on. It names no file or address."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from stageline.pipeline.core.plan import Cluster, Host, Part, Plan, Site, StagePlan

FRONT = 0  # the front process's machine; hosts are numbered from 1
CALLER = -1  # in the place of a stage: the source of a request's inputs
FEEDBACK = -2  # likewise, in a ring: of its last input

Exports = dict[int, list[int]]  # tensors, by the machine that needs them


@dataclass(frozen=True)
class Node:
    """A stage's place in the graph."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    replicas: int = 1
    machine: int = FRONT
    on_ray: bool = False  # the front carries its tensors, so they count as being on that machine
    batch: int = 0  # with `batching`: the requests among which each worker may choose

    @property
    def remote(self) -> bool:
        return self.on_ray or self.machine != FRONT


@dataclass(frozen=True)
class Topology:
    """Who needs what from whom. Each property has an entry for each stage.

    In a `ring`, a request may follow another: its last input is then that one's first result,
    which goes straight from the last stage's host to those that read it.
    """

    inputs: int
    results: tuple[int, ...]
    nodes: tuple[Node, ...]  # each after those that it reads
    sequences: bool = False  # each request has a lane, and keeps its turn in it
    ring: bool = False

    @classmethod
    def of(cls, plan: Plan, batches: Mapping[str, int] | None = None) -> Self:
        """`batches` has each `Node.batch`, by the stage's name."""
        machines: dict[object, int] = {host: i for i, host in enumerate(plan.hosts, 1)}
        nodes = tuple(
            Node(
                tuple(stage.reads),
                tuple(stage.writes),
                len(stage.replicas),
                machines[stage.site] if isinstance(stage.site, Host) else FRONT,
                isinstance(stage.site, Cluster),
                (batches or {}).get(stage.name, 0),
            )
            for stage in plan.stages
        )
        holding = plan.stages[0].part.holding
        hosted = all(node.machine != FRONT and node.replicas == 1 for node in nodes)
        ring = bool(holding and holding.decoder and hosted)
        return cls(len(plan.inputs), plan.results, nodes, bool(holding), ring)

    @classmethod
    def lone(cls, part: Part, site: Site | None = None) -> Self:
        """One stage, which reads all inputs and writes all results."""
        reads = tuple(range(len(part.inputs)))
        writes = tuple(range(len(reads), len(reads) + len(part.outputs)))
        node = Node(reads, writes, 1, int(isinstance(site, Host)), isinstance(site, Cluster))
        return cls(len(reads), writes, (node,))

    @property
    def tensors(self) -> int:
        return self.inputs + sum(len(node.writes) for node in self.nodes)

    @cached_property
    def sources(self) -> list[list[int]]:
        return sources_of(self.nodes)

    @cached_property
    def ancestors(self) -> list[set[int]]:
        found: list[set[int]] = []
        for sources in self.sources:
            found.append(set(sources).union(*(found[each] for each in sources)))
        return found

    @cached_property
    def after(self) -> list[list[int]]:
        """The stages that follow it with none in between."""
        after: list[list[int]] = [[] for _ in self.nodes]
        for stage, sources in enumerate(self.sources):
            for source in set(sources).difference(*(self.ancestors[each] for each in sources)):
                after[source].append(stage)
        return after

    @cached_property
    def hands_to(self) -> list[list[int]]:
        """Those of `after` that share its slots, and so can get their tickets from it."""
        shared = [None if node.on_ray else node.machine for node in self.nodes]
        return [
            [each for each in after if shared[each] == shared[stage] is not None]
            for stage, after in enumerate(self.after)
        ]

    @cached_property
    def handed_by(self) -> list[list[int]]:
        stages = range(len(self.nodes))
        return [[each for each in stages if stage in self.hands_to[each]] for stage in stages]

    @cached_property
    def awaits(self) -> list[list[int]]:
        """For a stage on a host: its sources on other hosts, whose tensors come by a link."""
        return [
            [each for each in sources if self.nodes[each].machine not in (FRONT, node.machine)]
            + [FEEDBACK] * (self.ring and self.inputs - 1 in node.reads)
            if node.machine != FRONT
            else []
            for node, sources in zip(self.nodes, self.sources, strict=True)
        ]

    @cached_property
    def in_order(self) -> list[bool]:
        """Whether requests reach it in the order of their admission.

        Replicas overtake each other, and a batch may leave an older request for the next.
        """
        keeps_order = [node.replicas == 1 and not node.batch for node in self.nodes]
        return [all(keeps_order[each] for each in own) for own in self.ancestors]

    def needed_for(self, tensors: Iterable[int]) -> set[int]:
        """The stages that it takes to make them."""
        wanted = set(tensors)
        makers = [i for i, node in enumerate(self.nodes) if wanted.intersection(node.writes)]
        return set(makers).union(*(self.ancestors[each] for each in makers))

    @cached_property
    def keeps(self) -> list[list[int]]:
        """The tensors that its outputs must spare. With the request's inputs, all can run again.

        The front spares all that hosts read, since each attempt sends them that again.
        """
        keeps, hosted = [], [node for node in self.nodes if node.machine != FRONT]
        for own, ancestors in zip(self.nodes, self.ancestors, strict=True):
            readers = [node for i, node in enumerate(self.nodes) if i not in ancestors]
            readers += hosted if own.machine == FRONT else []
            wanted = set(self.results).union(*(node.reads for node in readers))
            made = (tensor for each in sorted(ancestors) for tensor in self.nodes[each].writes)
            keeps.append([*range(self.inputs), *filter(wanted.__contains__, made)])
        return keeps

    @cached_property
    def exports(self) -> dict[int, Exports]:
        """For each source: what other machines need of its tensors."""
        needs = {FRONT: set(self.results)}
        for node in self.nodes:
            needs.setdefault(node.machine, set()).update(node.reads)
        given = self.inputs - self.ring
        made: dict[int, tuple[int, Iterable[int]]] = {CALLER: (FRONT, range(given))}
        made[FEEDBACK] = FRONT, range(given, self.inputs)
        made |= {stage: (node.machine, node.writes) for stage, node in enumerate(self.nodes)}
        return {
            source: {
                machine: wanted
                for machine in needs
                if machine != home and (wanted := [t for t in tensors if t in needs[machine]])
            }
            for source, (home, tensors) in made.items()
        }

    @property
    def links(self) -> list[tuple[int, int]]:
        """The pairs of hosts of which the first has tensors for the second."""
        pairs = {(n.machine, to) for i, n in enumerate(self.nodes) for to in self.exports[i]}
        pairs |= {(self.nodes[-1].machine, to) for to in self.exports[FEEDBACK]}
        return sorted((a, b) for a, b in pairs if FRONT not in (a, b) and a != b)

    def regions(self, machine: int) -> dict[int, int]:
        """The region of that machine's slots in which each source's tensors lie.

        A region has one writer at a time. So stages share one only if each waits for the one
        before, and whatever comes by a link has its own.
        """
        last, regions = ([CALLER], {CALLER: 0}) if machine == FRONT else ([], {})
        for stage, node in enumerate(self.nodes):
            if node.machine == machine:
                over = (
                    i for i, each in enumerate(last) if each in {CALLER, *self.ancestors[stage]}
                )
                regions[stage] = region = next(over, len(last))
                last[region : region + 1] = [stage]
        imported = (source for source, exports in self.exports.items() if machine in exports)
        return regions | {source: i for i, source in enumerate(imported, len(last))}


def sources_of(stages: Sequence[Node | StagePlan]) -> list[list[int]]:
    """For each stage, those whose outputs it reads."""
    writers = {tensor: i for i, stage in enumerate(stages) for tensor in stage.writes}
    return [sorted({writers[each] for each in stage.reads if each in writers}) for stage in stages]
