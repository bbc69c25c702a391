"""The examples of `state` and `generate`, on their real models."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from examples import smollm, vad
from stageline.pipeline.core.ort import open_session

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.fixture
def examples(tmp_path):
    """A folder with only the configurations, since examples write their models beside them."""
    for name in "smollm.yaml", "vad.yaml":
        shutil.copy(Path(smollm.__file__).with_name(name), tmp_path)
    return tmp_path


def test_smollm_answers_in_two_stages(hub, start, examples):
    hub(f"hf://{smollm.REPOSITORY}/model.safetensors")
    smollm.write(examples / "smollm2-135m")
    pipeline = start(examples / "smollm.yaml")
    question = {"role": "user", "content": "What is the capital of France?"}
    tokens = list(pipeline.generate([question], max_tokens=20))
    assert "".join(token.text for token in tokens) == "The capital of France is Paris."
    assert tokens[-1].finish_reason == "stop"
    assert len(pipeline.describe()["stages"]) == 2


@pytest.mark.usefixtures("hub")  # it skips tests that download, where those are not wanted
def test_each_listener_hears_what_a_plain_loop_does(examples, monkeypatch, capsys):
    heard, listen, read = [], vad.listen, vad.read

    def noted(pipeline, audio):
        heard.append((audio, chances := listen(pipeline, audio)))
        return chances

    monkeypatch.setattr(vad, "listen", noted)
    monkeypatch.setattr(vad, "read", lambda path: read(path)[: 12 * vad.RATE])
    monkeypatch.setattr(vad, "HERE", examples)
    monkeypatch.setattr("sys.argv", ["vad.py"])
    vad.main()

    assert len(heard) == 3
    whole = open_session(str(examples / "silero_vad.onnx"))
    for audio, chances in heard:
        state, expected = np.zeros((2, 1, 128), np.float32), []
        for chunk in vad.chunks(audio):
            chance, state = whole.run(None, chunk | {"state": state})
            expected.append(chance.item())
        np.testing.assert_allclose(chances, expected, atol=1e-4)

    # By the recording's annotation, nobody speaks before 6.7 s, and 4.9 of these 12 s are speech.
    timeline, seconds, *_ = capsys.readouterr().out.splitlines()[1].split()
    assert timeline.index("#") == 13
    assert float(seconds) == pytest.approx(4.9, abs=0.5)
