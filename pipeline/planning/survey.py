"""What ONNX Runtime can tell about a graph: the type of each tensor and the time of each node."""

import json
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from stageline.pipeline.ort import explain, open_session
from stageline.pipeline.partition.graph import Graph, name_of, writes
from stageline.pipeline.partition.split import SMALL_BYTES, extract, save
from stageline.pipeline.plan import Dimension, TensorSpec
from stageline.pipeline.planning.sample import ADVICE
from stageline.proto.arrays import DTYPES, Array
from stageline.proto.errors import ConfigError

_RUNS = 15
_SECONDS = 1.0  # fewer runs are made of a slow model, but at least three
_MAX_EVENTS = 100_000  # and of a very long one, whose profile takes longer to read than to make

_ORT_TYPES = {f"tensor({ir.DataType(code).name.lower()})": dtype for code, dtype in DTYPES.items()}


def declared_spec(value: ir.Value) -> TensorSpec | None:
    """What the model says of a value, if it is a tensor that can travel between stages."""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype not in DTYPES:
        return None
    shape = None
    if value.shape is not None:
        shape = _dimensions(s if isinstance(s, int) else s.value for s in value.shape)
    return TensorSpec(name_of(value), DTYPES[value.type.dtype], shape)


def infer_specs(graph: Graph) -> dict[ir.Value, TensorSpec]:
    """A spec for each computed tensor that can travel between stages.

    Unlike ONNX's own inference, ONNX Runtime's knows its contrib operators, and checks on the way
    that it can run the model. It does not need the weights' values for that.
    """
    large = {
        weight
        for weight in graph.model.graph.initializers.values()
        if weight.const_value is not None and weight.const_value.nbytes > SMALL_BYTES
    }
    values = [value for node in graph.nodes for value in writes(node)]
    skeleton = ir.to_proto(extract(graph, graph.nodes, values, as_inputs=large))
    try:
        session = open_session(skeleton.SerializeToString(), optimize=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise ConfigError(
            f"ONNX Runtime cannot load it: {explain(error)} "
            "(export it for an older opset, or upgrade onnxruntime)"
        ) from error
    return {
        # An empty shape is how it reports both a scalar and an unknown rank.
        value: TensorSpec(found.name, _ORT_TYPES[found.type], _dimensions(found.shape) or None)
        for value, found in zip(values, session.get_outputs(), strict=True)
        if found.type in _ORT_TYPES
    }


def time_nodes(graph: Graph, sample: Mapping[str, Array], folder: Path) -> dict[ir.Node, float]:
    """Seconds per node on one CPU thread, as the model really runs: optimized and fused.

    A fused kernel is named after one of its nodes or tensors, each in its own way. So these are
    all renamed `@index@` in a copy, and a kernel is charged to the index in its name.
    """
    model = extract(graph, graph.nodes, list(dict.fromkeys(value for _, value in graph.outputs)))
    index = {name_of(writes(node)[0]): i for i, node in enumerate(graph.nodes)}
    for node in model.graph:
        outputs = writes(node)
        if outputs[0].name in index:
            node.name = f"@{index[name_of(outputs[0])]}@"
            for position, value in enumerate(outputs):
                value.name = f"{node.name}{position}"
    feeds = {name: sample[name] for name in map(name_of, model.graph.inputs)}
    path = folder / "measured.onnx"
    save(model, path)
    try:
        events = _profile(path, feeds, runs=min(_RUNS, _MAX_EVENTS // len(graph.nodes)))
    except Exception as error:
        shapes = {name: list(array.shape) for name, array in feeds.items()}
        reason = re.sub(r"@(\d+)@", lambda m: graph.nodes[int(m[1])].name or "", explain(error))
        raise ConfigError(f"it fails when measured with {shapes}; {ADVICE} ({reason})") from error
    return {graph.nodes[i]: seconds for i, seconds in _charge(events).items()}


def _profile(path: Path, feeds: Mapping[str, Array], runs: int) -> list[dict[str, Any]]:
    session = open_session(str(path), profile=str(path.with_name("profile")))
    deadline = time.monotonic() + _SECONDS
    done = 0
    while done < 3 or (done < runs and time.monotonic() < deadline):
        session.run(None, feeds)
        done += 1
    events: list[dict[str, Any]] = json.loads(Path(session.end_profiling()).read_bytes())
    return events


def _charge(events: Iterable[dict[str, Any]]) -> dict[int, float]:
    """The median over the runs of each node's time."""
    runs: list[defaultdict[int, float]] = [defaultdict(float)]
    node, bodies = 0, list[tuple[int, int]]()
    for event in events:  # in the order in which they ended
        if event["name"] == "model_run":
            runs.append(defaultdict(float))
        elif event["name"].endswith("_kernel_time"):
            if named := re.search(r"@(\d+)@", event["name"]):
                # Unnamed kernels that began after this one ran in its body, and are in its time.
                # Others, such as changes of layout, go to the node that ran before them.
                runs[-1][node] += sum(took for began, took in bodies if began < event["ts"]) / 1e6
                node, bodies = int(named[1]), []
                runs[-1][node] += event["dur"] / 1e6
            else:
                bodies.append((event["ts"], event["dur"]))
    runs.pop()
    return {node: statistics.median(run[node] for run in runs) for node in list(runs[0])}


def _dimensions(sizes: Iterable[Dimension]) -> tuple[Dimension, ...]:
    return tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)
