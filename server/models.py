"""KServe's models: the metadata and the calls that its gRPC and REST protocols share."""

from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from stageline.common.arrays import BYTES, STRING, Array, Inputs, type_of
from stageline.common.errors import InputError, NotFound
from stageline.common.result import Result
from stageline.common.waiting import Wait
from stageline.pipeline.core.plan import Plan, TensorSpec
from stageline.pipeline.runtime.calls import infer
from stageline.pipeline.stages.stage import PHASES
from stageline.proto.json import from_base64
from stageline.proto.kserve import DATATYPES, SCALAR, Parameters, check_wanted, reading
from stageline.server.repository import Entry, Repository
from stageline.server.served import Served
from stageline.server.triton import infer_in_sequence, plan_for

VERSION, _PLATFORM = "1", "stageline"
RESTARTING = "a stage is restarting"  # why one that takes requests is not ready
_EXTENSIONS = "model_configuration", "model_repository", "statistics", "sequence"

Document = dict[str, Any]  # as JSON has it, and a message's constructor takes it


def find(repository: Repository, name: str, version: str) -> Entry:
    entry = repository.entry(name)
    if version not in ("", VERSION):
        raise NotFound(f"unknown model {name!r} version {version:.20}; its version is {VERSION}")
    return entry


def server_metadata(*more: str) -> Document:
    extensions = [*_EXTENSIONS, "sequence(string_id)", *more]
    return {"name": "stageline", "version": version("stageline"), "extensions": extensions}


def index(repository: Repository, only_ready: bool) -> list[Document]:
    return [
        {"name": entry.name, "version": VERSION, **_state(entry)}
        for entry in repository.entries.values()
        if entry.is_ready or not only_ready
    ]


def load(repository: Repository, name: str, parameters: Collection[str]) -> None:
    if parameters:
        raise InputError("a load reads the server's own files again, and takes no parameters")
    repository.reload(name)


def metadata(plan: Plan) -> Document:
    document: Document = {"name": plan.name, "versions": [VERSION], "platform": _PLATFORM}
    for key, specs in ("inputs", plan.given), ("outputs", plan.returned):
        document[key] = [
            {"name": x.name, "datatype": DATATYPES[x.dtype], "shape": _dims(x, plan)} for x in specs
        ]
    return document


def config(served: Served) -> Document:
    plan, state = served.engine.plan, served.engine.config.state
    document: Document = {"name": plan.name, "platform": _PLATFORM, "backend": _PLATFORM}
    for key, specs in ("input", plan.given), ("output", plan.returned):
        types = (f"TYPE_{DATATYPES[x.dtype]}".replace("BYTES", "STRING") for x in specs)
        document[key] = [
            {"name": x.name, "data_type": kind, "dims": _dims(x, plan)}
            | ({"optional": True} if x.optional and key == "input" else {})
            for x, kind in zip(specs, types, strict=True)
        ]
    if state:
        idle = round(min(1e6 * state.idle_timeout, 2**63))
        document["sequence_batching"] = {"max_sequence_idle_microseconds": idle}
    return document


def statistics(repository: Repository, name: str, version: str) -> Document:
    """One pipeline's counts, or without a name those of all."""
    asked = [find(repository, name, version).loaded()] if name else repository.served
    return {"model_stats": [*map(_statistics, asked)]}


def checked(plan: Plan, arrays: Mapping[str, Array], wanted: Collection[str]) -> Inputs:
    """A request's inputs, with scalars, text and bytes as the model has them."""
    if plan.decoder:
        raise InputError(
            f"{plan.name!r} generates text, which is not served over KServe; use OpenAI's API, "
            "`Client.generate`, or the Generate call of stageline.v1.Pipeline"
        )
    check_wanted(wanted, [spec.name for spec in plan.returned])
    given = {
        spec.name: _fitted(spec, arrays[spec.name]) for spec in plan.given if spec.name in arrays
    }
    return {**arrays, **given}


def run(
    served: Served, inputs: Inputs, wanted: Sequence[str], parameters: Parameters, wait: Wait
) -> Result:
    """In a sequence every stage runs, whichever outputs are `wanted`."""
    timeout = parameters.get("timeout")
    if type(timeout) is int and timeout > 0:
        wait.shorten(min(timeout, 2**63) / 1e6)
    if plan_for(served, parameters).state:
        return infer_in_sequence(served, parameters, inputs, wait)
    return infer(served.engine, inputs, wait, wanted=tuple(wanted) or None)


def _fitted(spec: TensorSpec, array: Array) -> Array:
    """KServe has one type for text and bytes. In JSON that comes as text, and else as bytes."""
    with reading(spec.name):
        if (spec.dtype, type_of(array)) == (STRING, BYTES):
            array = np.array([each.decode() for each in array.flat], STRING).reshape(array.shape)
        elif (spec.dtype, type_of(array)) == (BYTES, STRING):
            array = from_base64(array)
    return array.reshape(()) if array.shape == SCALAR and spec.shape == () else array


def _state(entry: Entry) -> Document:
    if entry.is_ready:
        return {"state": "READY"}
    reason = entry.refusal or RESTARTING
    return {"state": "LOADING" if entry.is_loading else "UNAVAILABLE", "reason": reason}


def _statistics(served: Served) -> Document:
    metrics = served.engine.metrics
    ok = metrics.requests["ok"]
    wait, compute, copy = (metrics.seconds(phase) for phase in PHASES)
    seconds = {"success": metrics.request.sum, "queue": wait, "compute_input": copy}
    seconds |= {"compute_infer": compute, "compute_output": 0}
    durations = {name: {"count": ok, "ns": round(1e9 * each)} for name, each in seconds.items()}
    return {
        "name": served.engine.plan.name,
        "version": VERSION,
        "inference_count": ok,
        "execution_count": sum(metrics.stages[-1].runs.values()),
        "inference_stats": durations | {"fail": {"count": sum(metrics.requests.values()) - ok}},
    }


def _dims(spec: TensorSpec, plan: Plan) -> list[int]:
    """The protocol cannot say that the rank is open, so such a tensor is shown as a row."""
    if spec.shape is None:
        return [-1]
    shape = spec.shape or (SCALAR if any(spec is each for each in plan.inputs) else ())
    return [size if isinstance(size, int) else -1 for size in shape]
