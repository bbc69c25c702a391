"""What `describe` says of a pipeline."""

from collections.abc import Iterable, Sequence
from typing import Any

from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.runtime.replica import Replica
from stageline.pipeline.worker.protocol import Ready


def describe(
    plan: Plan,
    config: Config,
    loaded: Sequence[Sequence[Ready]],
    replicas: Sequence[Sequence[Replica]],
) -> dict[str, Any]:
    """`loaded` is what each stage's workers said when they first did."""
    return {
        "name": plan.name,
        "inputs": [spec.describe() for spec in plan.given],
        "outputs": [spec.describe() for spec in plan.returned],
        **_sequences(plan, config),
        "stages": [
            {
                "name": stage.name,
                "inputs": plan.wires(stage),
                "device": ", ".join(stage.devices),
                "device_name": _distinct(each.device_name for each in ready),
                "pids": [each.ready.pid for each in own if each.serving and each.ready],
                "nodes": stage.part.nodes,
                "cpu_nodes": max(each.cpu_nodes for each in ready),
                "replay": _distinct(each.replay for each in ready),
            }
            for stage, ready, own in zip(plan.stages, loaded, replicas, strict=True)
        ],
    }


def _sequences(plan: Plan, config: Config) -> dict[str, Any]:
    if config.state:
        return {"state": config.state.model_dump(exclude={"tensors"})}
    if not (config.generate and plan.decoder and plan.text):
        return {}
    return {
        "generate": {
            "max_context": config.generate.context(plan.decoder),
            "max_sequences": config.generate.max_sequences,
            "vocabulary": plan.decoder.vocabulary,
            "chat": bool(plan.text.template),
        }
    }


def _distinct(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))
