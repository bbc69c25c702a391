"""From a Plan in which the state travels to the one that runs, in which the stages hold it."""

from collections.abc import Sequence
from dataclasses import replace

from stageline.common.arrays import Array, Inputs
from stageline.common.errors import InputError
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.plan import Plan, TensorSpec
from stageline.pipeline.core.state import Holding, StateTensor
from stageline.pipeline.generation.scheduler import Grouping
from stageline.pipeline.graph.signature import Signature
from stageline.pipeline.planner.wiring import Offer, Source, Wiring
from stageline.pipeline.stages.step import FED, LOGITS, NOTHING, STEP, TOKENS

GENERATES = "this pipeline is a language model; call generate(), or use `stageline chat`"


def with_holding(plan: Plan, config: Config) -> Plan:
    """Its first input is the step. With `state`, the given inputs and the state's follow.

    Its outputs are the returned ones and then the state's, or a decoder's tokens and logits.
    """
    if not plan.state and not plan.decoder:
        return plan
    sources = [Source(None, spec.name) for spec in plan.inputs]
    sources += [Source(i, name) for i, s in enumerate(plan.stages) for name in s.part.outputs]
    wiring = Wiring()
    wiring.inputs[STEP] = _any(STEP)
    results = (_hold_cache if plan.decoder else _hold_state)(plan, config, sources, wiring)
    wired = wiring.plan(plan.name, [stage.name for stage in plan.stages], results)
    stages = (
        replace(new, replicas=old.replicas, timeout=old.timeout, memory=old.memory)
        for new, old in zip(wired.stages, plan.stages, strict=True)
    )
    return replace(wired, stages=tuple(stages))


def holder(plan: Plan, tensor: StateTensor) -> int | None:
    """The stage that keeps it. One that several stages need travels with each request instead."""
    read, written = _ends(plan, tensor)
    readers = [i for i, stage in enumerate(plan.stages) for each in stage.reads if each == read]
    wanted = [*plan.results, *(each for stage in plan.stages for each in stage.reads)]
    if len(readers) == 1 and wanted.count(written) == 1:
        return readers[0] if written in plan.stages[readers[0]].writes else None
    return None


def first_state(plan: Plan, given: Sequence[Array]) -> list[Array]:
    inputs = {spec.name: array for spec, array in zip(plan.given, given, strict=True)}
    return [each.zeros(inputs) for each in plan.state]


def signature_of(plan: Plan) -> Signature:
    if plan.decoder:
        return _NoTensors(())
    return Signature(plan.given, () if plan.state else plan.stages)


class _NoTensors(Signature):
    """The signature of a pipeline that takes prompts."""

    def check(self, inputs: Inputs) -> dict[str, Array]:
        raise InputError(GENERATES)


def _hold_state(plan: Plan, config: Config, sources: list[Source], wiring: Wiring) -> list[Offer]:
    specs = {spec.name: spec for spec in plan.inputs}
    for name in [*(spec.name for spec in plan.given), *(each.input for each in plan.state)]:
        wiring.inputs[name] = specs[name]
    held = [(holder(plan, each), *_ends(plan, each)) for each in plan.state]
    for i, stage in enumerate(plan.stages):
        part, names = stage.part, dict(zip(stage.reads, stage.part.inputs, strict=True))
        pairs = tuple((names[read], sources[made].name) for at, read, made in held if at == i)
        holding = Holding(tuple(part.inputs), tuple(part.outputs), pairs)
        wiring.parts.append(replace(part, inputs=[STEP, *part.inputs], holding=holding))
        wiring.feeds.append([Source(None, STEP), *(sources[each] for each in stage.reads)])
    offers = {
        spec.name: Offer(spec, sources[tensor])
        for spec, tensor in zip(plan.outputs, plan.results, strict=True)
    }
    order = [*(spec.name for spec in plan.returned), *(each.output for each in plan.state)]
    return [offers[name] for name in order]


def _hold_cache(plan: Plan, config: Config, sources: list[Source], wiring: Wiring) -> list[Offer]:
    """Only the tensors that cross the cuts are left: the stages make or keep all others."""
    assert plan.decoder and config.generate
    decoder, last = plan.decoder, len(plan.stages) - 1
    rows = Grouping.of(plan.replica_counts, config.generate.max_sequences).rows
    context = config.generate.context(decoder)
    feeds = [[sources[t] for t in stage.reads if t >= len(plan.inputs)] for stage in plan.stages]
    crossing = {source for feed in feeds for source in feed}
    wiring.inputs[FED], tokens = _any(FED), {e.name for e in decoder.inputs if e.role == "tokens"}
    for i, (stage, feed) in enumerate(zip(plan.stages, feeds, strict=True)):
        part = stage.part
        feed += [Source(None, FED)] if tokens.intersection(part.inputs) else []
        outputs = [name for name in part.outputs if Source(i, name) in crossing]
        wiring.parts.append(
            replace(
                part,
                inputs=[STEP, *(source.name for source in feed)],
                outputs=[TOKENS, LOGITS] if i == last else outputs,
                holding=Holding(
                    tuple(part.inputs), tuple(part.outputs), (), decoder, rows, context
                ),
            )
        )
        wiring.feeds.append([Source(None, STEP), *feed])
    return [Offer(_any(name), Source(last, name)) for name in (TOKENS, LOGITS)]


def _ends(plan: Plan, tensor: StateTensor) -> tuple[int, int]:
    """The numbers of its input and its output."""
    inputs, outputs = ([spec.name for spec in each] for each in (plan.inputs, plan.outputs))
    return inputs.index(tensor.input), plan.results[outputs.index(tensor.output)]


def _any(name: str) -> TensorSpec:
    return TensorSpec(name, NOTHING.dtype, None)
