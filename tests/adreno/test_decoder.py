"""A language model on `device: adreno`, under the layer that plays Qualcomm's driver."""

import onnx
import pytest

from tests.adreno.test_adreno import layer
from tests.support import decoders
from tests.support.observe import metric

__all__ = ["layer"]


@pytest.mark.opencl
def test_a_decoder_in_4_bits_replays_recordings(layer, start, tmp_path, caplog):
    model = decoders.write_decoder(tmp_path, "fused", precision="int4", layers=1, context=128)
    proto = onnx.load(model)
    for attribute in (each for node in proto.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":  # or the plain loop would round its activations
            attribute.i = 1
    onnx.save(proto, model)
    stages = [{"device": "adreno", "strict": True}]
    pipeline = start({"model": model, "generate": {"max_sequences": 1}, "stages": stages})
    tokens = [token.id for token in pipeline.generate("a", max_tokens=70)]
    assert tokens == decoders.plain_loop(model, "a", 70)
    assert metric(pipeline.metrics(), "stage_runs_total", mode="replay") == 70
    assert (pipeline.describe()["stages"][0]["replay"], caplog.text) == ("qcom_recording", "")
