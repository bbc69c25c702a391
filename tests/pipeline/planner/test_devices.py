import pytest

from stageline.pipeline import ConfigError

NEGATE = "g (float[N] x) => (y) { y = Neg(x) }"


def test_the_first_device_that_is_present_is_chosen_and_announced(start, model, caplog):
    pipeline = start({"model": model(NEGATE), "devices": [["cuda:63", "cpu"]]})
    assert pipeline.describe()["stages"][0]["device"] == "cpu"
    assert "runs on cpu, as cuda:63 is absent" in caplog.text


def test_a_missing_library_is_named_with_its_extra(start, model, tmp_path, monkeypatch):
    (tmp_path / "pyopencl.py").write_text("raise ModuleNotFoundError('No module named pyopencl')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match="pyopencl; install Stageline's `opencl` extra"):
        start({"model": model(NEGATE), "devices": ["opencl"]})


@pytest.mark.opencl
def test_an_absent_index_is_refused(start, model):
    with pytest.raises(ConfigError, match="choose from opencl:0"):
        start({"model": model(NEGATE), "devices": ["opencl:63"]})
