"""A whole decoder with GroupQueryAttention, on one thread and one core: FOLDER CORE.

Past and present are one buffer, bindings are made once, all prompts run as one batch, and the head
sees only the last position.
"""

import json
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from decoding import serve


def with_last_logits(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    ((place, head),) = ((i, node) for i, node in enumerate(graph.node) if "logits" in node.output)
    if not head.op_type.startswith("MatMul"):
        raise SystemExit(f"the logits come from a {head.op_type}; the bare loop needs a MatMul")
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last"))
    last = onnx.helper.make_node("Gather", [head.input[0], "last"], ["last_position"], axis=1)
    head.input[0] = "last_position"
    graph.node.insert(place, last)
    del graph.value_info[:]
    next(x for x in graph.output if x.name == "logits").type.tensor_type.shape.dim[1].dim_value = 1
    return model


@cache
def bound(rows: int, context: int) -> tuple[onnxruntime.IOBinding, np.ndarray, list[np.ndarray]]:
    """A binding, and the logits and the cache that it writes to."""
    binding, decoder, buffers = session.io_binding(), config["decoder"], []
    shape = rows, decoder["num_key_value_heads"], context, decoder["head_size"]
    for past in (x.name for x in session.get_inputs() if x.name.startswith("past_key_values.")):
        buffers.append(np.zeros(shape, np.float32))
        binding.bind_ortvalue_input(past, value := wrap(buffers[-1]))
        binding.bind_ortvalue_output(past.replace("past_key_values", "present"), value)
    logits = np.empty((rows, 1, config["vocab_size"]), np.float32)
    binding.bind_ortvalue_output("logits", wrap(logits))
    return binding, logits, buffers


def prepare(prompts: np.ndarray, count: int) -> Iterator[np.ndarray]:
    rows, length = prompts.shape
    binding, logits, _ = bound(rows, length + count)
    ids, mask = np.empty((rows, 1), np.int64), np.zeros((rows, length + count), np.int64)
    mask[:, :length] = 1

    def bind(*arrays: np.ndarray) -> None:
        for name, array in zip(["input_ids", "attention_mask"], arrays, strict=True):
            binding.bind_ortvalue_input(name, wrap(array))

    def steps() -> Iterator[np.ndarray]:
        bind(prompts, ones := np.ones_like(prompts))  # noqa: F841 (a binding does not keep it)
        for position in range(length, length + count):
            session.run_with_iobinding(binding)
            yield logits.argmax(-1, out=ids)[:, 0]
            if position == length:
                bind(ids, mask)
            mask[:, position] = 1  # attention counts the ones, so the width can stay

    return steps()


folder, wrap = Path(sys.argv[1]), onnxruntime.OrtValue.ortvalue_from_numpy
os.sched_setaffinity(0, [int(sys.argv[2])])
config = json.loads((folder / "genai_config.json").read_text())["model"]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(
    with_last_logits(onnx.load(folder / "model.onnx")).SerializeToString(), options
)
serve(prepare)
