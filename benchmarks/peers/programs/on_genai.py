"""A decoder in onnxruntime-genai, with two threads: FOLDER."""

import json
import os
import sys
from collections.abc import Iterator

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime_genai as genai
from decoding import serve


def prepare(prompts: np.ndarray, count: int) -> Iterator[np.ndarray]:
    rows, length = prompts.shape
    params = genai.GeneratorParams(model)
    lengths = dict.fromkeys(["min_length", "max_length"], length + count)  # so no end token comes
    params.set_search_options(batch_size=rows, do_sample=False, **lengths)
    generator = genai.Generator(model, params)

    def steps() -> Iterator[np.ndarray]:
        generator.append_tokens(prompts.astype(np.int32))
        for _ in range(count):
            generator.generate_next_token()
            yield generator.get_next_tokens()

    return steps()


config = genai.Config(sys.argv[1])
config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 2}}}}))
model = genai.Model(config)
serve(prepare)
