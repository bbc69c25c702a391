"""What a profile says to change. Each rule reads the measurements, and speaks or keeps quiet."""

from collections.abc import Iterator
from typing import NamedTuple

from stageline.pipeline.planner.cutting import show_bytes
from stageline.pipeline.tools.profile import Profile

_BUSY = 0.75  # a stage that runs for less of the time is not what the others wait for
_IDLE = 0.8  # of the bottleneck's busy time: a stage below this could take more
_COPYING = 0.25  # of a stage's time
_ONE_NODE = 0.7  # of a stage's time: no cut can even that out
_OVERSUBSCRIBED = 1.25  # busy threads for each core

_MORE_SEQUENCES = "Run more sequences at once, with a higher `max_sequences` if need be"


class Advice(NamedTuple):
    """One thing that limits the pipeline, and what to do about it."""

    finding: str
    remedy: str  # with code in backticks, and so without names from a model


def advise(profile: Profile) -> list[Advice]:
    """What limits the whole pipeline comes first. Empty if nothing needs to change."""
    advice = [*_starved(profile)] or [*_oversubscribed(profile), *_uneven(profile)]
    for stage in sorted(range(len(profile.stages)), key=profile.busy, reverse=True):
        for rule in _on_cpu, _copying, _eager:
            advice += rule(profile, stage)
    return advice


def _starved(profile: Profile) -> Iterator[Advice]:
    busy = max(map(profile.busy, range(len(profile.stages))))
    if busy >= _BUSY:
        return
    idle = f"no stage is busy more than {busy:.0%} of the time"
    in_sequences = profile.plan.state or profile.plan.decoder
    if profile.front > busy:
        batching = "Raise `batching.max_size`" if profile.config.batching else "Turn `batching` on"
        larger = f"{batching} or send more rows in each request"
        if in_sequences:
            larger = _MORE_SEQUENCES if profile.plan.decoder else "Send more in each request"
        fewer = ", and use fewer stages" * (len(profile.stages) > 1)
        yield Advice(
            f"The front process is the limit: it uses {profile.front:.0%} of a core, and {idle}.",
            f"{larger}{fewer}. Its cost is for each {'step' if profile.plan.decoder else 'request'}"
            " and each stage, so faster stages would gain nothing.",
        )
    else:
        more = _MORE_SEQUENCES if in_sequences else "Raise `queue.depth` if runs take uneven times"
        yield Advice(
            f"The workers wait for work: {idle}.",
            f"{more}, and check that other programs leave the cores free.",
        )


def _oversubscribed(profile: Profile) -> Iterator[Advice]:
    threads = _busy_threads(profile)
    if threads > _OVERSUBSCRIBED * profile.cores:
        yield Advice(
            f"The workers compete for the cores: {threads:.1f} threads are busy on "
            f"{profile.cores:g}.",
            "Lower `threads` or `replicas`, use fewer CPU stages, or move one to a GPU.",
        )


def _uneven(profile: Profile) -> Iterator[Advice]:
    """Resting costs nothing in a Python stage, which holds neither a device nor cores.

    Where a model's branches fork or join, more work would only keep them from running side by side.
    """
    slow, stages = profile.slowest, profile.plan.stages
    resting = [
        i
        for i, stage in enumerate(stages)
        if not stage.part.function and profile.busy(i) < _IDLE * profile.busy(slow)
        if not (_is_cut(profile, i) and _is_junction(profile, i))
    ]
    if not resting:
        return
    sharing = [i for i in resting if _is_cut(profile, i) and _is_cut(profile, slow)]
    sharing = [i for i in sharing if profile.in_line(i, slow)]
    idle = min(sharing or resting, key=profile.busy)
    finding = (
        f"Stage {stages[slow].name!r} holds the others up: it is busy {profile.busy(slow):.0%} of "
        f"the time, and {stages[idle].name!r} only {profile.busy(idle):.0%}."
    )
    more = f"Give the slow stage `replicas: {len(stages[slow].replicas) + 1}`"
    if stages[slow].replicas[0].device.backend.is_gpu:
        more += ", each on a GPU of its own"
    elif not stages[slow].site and _busy_threads(profile) + 0.5 > profile.cores:
        more += " on a machine with more cores"
    nodes = [node for node in profile.nodes if node.stage == stages[slow].name]
    if stages[slow].part.function:
        yield Advice(finding, f"{more}, or make its function faster.")
    elif not sharing:
        yield Advice(finding, f"{more}, or move it to a faster device.")
    elif nodes and nodes[0].seconds > _ONE_NODE * sum(node.seconds for node in nodes):
        yield Advice(
            f"{finding} Most of that is one node, {nodes[0].node!r}.",
            f"No cut can share one node out. {more}, or replicate the whole model as one stage.",
        )
    else:
        yield Advice(
            finding,
            f"Move the cut {'later' if idle < slow else 'earlier'} with `until`, so that about "
            f"{_excess(profile, slow, idle):.0%} of the slow stage's work goes to the idle one.",
        )


def _on_cpu(profile: Profile, stage: int) -> Iterator[Advice]:
    described = profile.described[stage]
    if described["cpu_nodes"]:
        yield Advice(
            f"Stage {described['name']!r} leaves {described['cpu_nodes']} of its "
            f"{described['nodes']} nodes to the CPU, so their tensors leave {described['device']}.",
            "Cut so that they fall in a CPU stage, or define them in `ops`. The warning at the "
            "start names them.",
        )


def _copying(profile: Profile, stage: int) -> Iterator[Advice]:
    """Only where it costs throughput: in a stage that has little time to spare."""
    plan, times = profile.plan.stages[stage], profile.stages[stage]
    share = times["copy"] / (times["copy"] + times["compute"])
    if share < _COPYING or profile.busy(stage) < _BUSY:
        return
    if profile.plan.decoder and not plan.site:
        yield Advice(
            f"Stage {plan.name!r} spends {share:.0%} of its time copying its cache for each step.",
            "Only GroupQueryAttention on `cpu` works in the cache itself; onnxruntime-genai's "
            "builder exports models with it.",
        )
        return
    size = sum(each.size for each in profile.traffic if stage in (each.source, each.target))
    remedy = "Return smaller tensors" if plan.part.function else "Cut where the tensors are smaller"
    if len(profile.stages) == 1:
        remedy = "Send and return smaller tensors"
    yield Advice(
        f"Stage {plan.name!r} spends {share:.0%} of its time copying: {show_bytes(size)} go in and "
        "out for each request.",
        remedy + ", or use a faster link to its machine" * bool(plan.site) + ".",
    )


def _eager(profile: Profile, stage: int) -> Iterator[Advice]:
    plan = profile.plan.stages[stage]
    on_gpu = plan.replicas[0].device.backend.is_gpu
    # A CPU replays by binding to the slot, where a sequence's tensors do not lie.
    if plan.part.function or (not on_gpu and (profile.plan.state or profile.plan.decoder)):
        return
    modes = [each.mode for each in profile.slices if each.stage == stage]
    if 2 * modes.count("replay") < len(modes):
        remedy = (
            "It has strings, or shapes that depend on the data. Give those nodes a small stage of "
            "their own, so that the rest replays."
        )
        yield Advice(
            f"Stage {plan.name!r} replays only {modes.count('replay'):,} of {len(modes):,} runs.",
            remedy if plan.replicas[0].capture else "Take `capture: false` out.",
        )
    elif on_gpu and profile.described[stage]["replay"] == "bound":
        yield Advice(
            f"Stage {plan.name!r} launches its kernels one by one, since its driver records none.",
            "A newer driver may: `stageline devices` shows what each can replay.",
        )


def _is_cut(profile: Profile, stage: int) -> bool:
    return not profile.config.bundle and profile.config.line[stage].is_cut


def _is_junction(profile: Profile, stage: int) -> bool:
    return len(profile.follows(stage)) > 1 or len(profile.topology.after[stage]) > 1


def _busy_threads(profile: Profile) -> float:
    return sum(
        track.busy * profile.plan.stages[track.stage].replicas[track.replica].threads
        for track in profile.tracks
        if track.device.backend.needs_cores and not track.device.site
    )


def _excess(profile: Profile, slow: int, idle: int) -> float:
    """The share of its work that `slow` has to hand over, were their workers equally fast."""
    counts = profile.plan.replica_counts
    work = [profile.busy(i) * counts[i] for i in (slow, idle)]
    return 1 - sum(work) * counts[slow] / (counts[slow] + counts[idle]) / work[0]
