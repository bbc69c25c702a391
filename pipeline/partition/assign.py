"""Decides which stage each node belongs to."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from stageline.common.errors import ConfigError, suggest
from stageline.pipeline.graph.graph import Graph, name_of, needed_for, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.partition.kept import Kept


@dataclass(frozen=True)
class Cut:
    """The end of a stage, as the configuration names it."""

    stage: str
    until: Sequence[str] = ()  # none: wherever balances best


def assign(
    graph: Graph,
    cuts: Sequence[Cut],
    typed: Container[ir.Value],
    share: Callable[[Sequence[ir.Node], range], list[Sequence[ir.Node]]],
    kept: Sequence[Kept] = (),
) -> list[Sequence[ir.Node]]:
    """The nodes of each stage, in running order.

    A stage with `until` takes every node not yet taken that those names need, and the last stage
    takes the rest. Stages without `until` share the nodes of the next such stage with it:
    `share` is given those nodes and the stages' positions, and returns the nodes of each.
    """
    stages: list[Sequence[ir.Node]] = []
    left = list(graph.nodes)
    for position, cut in enumerate(cuts, 1):
        last = position == len(cuts)
        if not cut.until and not last:
            continue
        needed = _needed(graph, cut, typed) if cut.until else set(left)
        row = [node for node in left if node in needed]
        left = [node for node in left if node not in needed]
        if not row:
            raise _empty(graph, cuts, cut, stages, typed)
        if last and left:
            raise ConfigError(
                f"stage {cut.stage!r} is the last, so it takes all remaining nodes; "
                "remove its `until`, or add a stage after it"
            )
        _check_cache(graph, cut, set(row), [each for each in kept if each.is_cache], typed)
        sharing = range(len(stages), position)
        stages += [row] if len(sharing) == 1 else share(row, sharing)
    _check_types(graph, cuts, stages, typed)
    return stages


def _needed(graph: Graph, cut: Cut, typed: Container[ir.Value]) -> set[ir.Node]:
    """A name stands for the tensor if there is one, else for the nodes so named."""
    named: dict[str, list[ir.Value]] = {}
    for node in graph.nodes:
        if node.name:
            named.setdefault(node.name, []).extend(writes(node))
    named |= {name_of(value): [value] for node in graph.nodes for value in writes(node)}
    for name in cut.until:
        if name not in named:
            problem = _why_unknown(graph, name, typed) or (
                f"names no tensor or node in the model; {suggest(name, named)}"
            )
            raise ConfigError(f"stage {cut.stage!r}: `until: {name}` {problem}")
    return needed_for(value for name in cut.until for value in named[name])


def _why_unknown(graph: Graph, name: str, typed: Container[ir.Value]) -> str | None:
    def has_name(node: ir.Node) -> bool:
        return name == node.name or any(name == value.name for value in node.outputs)

    for node in graph.nodes:
        if any(map(has_name, ir.traversal.RecursiveGraphIterator([node]))):  # type: ignore[arg-type]
            return f"is inside the body of a {node.op_type}; {_cut_after(graph, [node], typed)}"
    main = graph.model.graph
    given = name in main.initializers or any(name == value.name for value in graph.inputs)
    if given or any(map(has_name, graph.constants)):
        return f"is an input or a constant; cut at something computed{_example(graph, typed)}"
    if any(map(has_name, main)):
        return f"leads to no output; cut at something that does{_example(graph, typed)}"
    return None


def _empty(
    graph: Graph,
    cuts: Sequence[Cut],
    cut: Cut,
    stages: Sequence[Sequence[ir.Node]],
    typed: Container[ir.Value],
) -> ConfigError:
    taken = {node for stage in stages for node in stage}
    free = [node for node in graph.nodes if node not in taken]
    previous = cuts[len(stages) - 1].stage
    if not free:
        return ConfigError(
            f"stage {cut.stage!r} would be empty: nothing is left after stage {previous!r}; "
            f"use fewer stages, or cut at something earlier{_example(graph, typed)}"
        )
    later = _first_cut(graph, free[:1], typed)
    return ConfigError(
        f"stage {cut.stage!r} would be empty: `until: {', '.join(cut.until)}` is computed by the "
        f"end of stage {previous!r}; put the cuts in order, or "
        + (f"cut at {later} or later" if later else "use fewer stages")
    )


def _check_types(
    graph: Graph,
    cuts: Sequence[Cut],
    stages: Sequence[Sequence[ir.Node]],
    typed: Container[ir.Value],
) -> None:
    home = {node: i for i, stage in enumerate(stages) for node in stage}
    for reader, i in home.items():
        for value in reads(reader):
            writer = value.producer()
            if writer in home and home[writer] != i and value not in typed:
                advice = _cut_after(graph, stages[home[writer]], typed)
                raise ConfigError(
                    f"stage {cuts[home[writer]].stage!r}: {value.name!r} cannot cross a cut, as "
                    f"it is not a plain tensor of a known type; {advice}"
                )


def _check_cache(
    graph: Graph, cut: Cut, row: set[ir.Node], cache: Sequence[Kept], typed: Container[ir.Value]
) -> None:
    if not (parted := [each for each in cache if each.is_parted_by(row)]):
        return
    nodes = set[ir.Node]().union(*(each.nodes for each in parted))
    advice = "cut before it"
    for node in graph.nodes[max(map(graph.nodes.index, nodes)) : -1]:
        taken = needed_for(writes(node)) - graph.constants
        whole = taken >= nodes and not any(each.is_parted_by(taken) for each in cache)
        if whole and all(value in typed for value in graph.outputs_of(taken)):
            advice = f"cut at {name_of(writes(node)[0])!r}, after it"
            break
    raise ConfigError(
        f"stage {cut.stage!r}: `until: {', '.join(cut.until)}` is amid the nodes that use the "
        f"cache {parted[0].input.name!r}, which has to stay in one stage; {advice}"
    )


def _first_cut(graph: Graph, nodes: Iterable[ir.Node], typed: Container[ir.Value]) -> str | None:
    """The `until` of the first cut after `nodes` that only `typed` tensors cross, if any."""
    done: set[ir.Node] = set()
    while more := needed_for(value for node in nodes for value in writes(node)) - done:
        done |= more
        held = {v for node in done - graph.constants for v in writes(node) if v not in typed}
        nodes = [node for node in graph.nodes if not held.isdisjoint(reads(node))]
    if done.issuperset(graph.nodes):
        return None
    read = {value.producer() for node in done for value in reads(node)}
    ends = [name_of(writes(node)[0]) for node in graph.nodes if node in done and node not in read]
    return repr(ends[0] if len(ends) == 1 else ends)


def _cut_after(graph: Graph, nodes: Iterable[ir.Node], typed: Container[ir.Value]) -> str:
    until = _first_cut(graph, nodes, typed)
    return f"cut at {until}, after it" if until else "cut before it, or use fewer stages"


def _example(graph: Graph, typed: Container[ir.Value]) -> str:
    until = _first_cut(graph, [graph.nodes[(len(graph.nodes) - 1) // 2]], typed)
    return f", like {until}" if until else ""
