"""GPUs that the installed NVRTC cannot compile for."""

import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.core.plan import Device, Part, Placement
from tests.support.backends import on_the_standin, standin


def test_nvrtc_lists_what_it_compiles_for():
    from stageline.pipeline.stages.cuda import nvrtc

    oldest = min(nvrtc.architectures())
    assert nvrtc.compile_for(f"sm_{oldest}", "").startswith(b"\x7fELF")
    if oldest > 70:
        with pytest.raises(RuntimeError, match="gpu-architecture"):
            nvrtc.compile_for("sm_70", "")


@pytest.mark.parametrize(
    ("architecture", "remedy"), [("35", "opencl"), ("70", r"\[cuda12\]"), ("120", r"\[cuda13\]")]
)
def test_such_a_gpu_is_absent_and_the_remedy_is_named(architecture, remedy, monkeypatch):
    monkeypatch.setattr(standin("cupy.cuda").Device, "compute_capability", architecture)
    refusal = rf"cannot compile for stand-in \(sm_{architecture}\).*{remedy}"
    with on_the_standin() as cuda:
        with pytest.raises(ConfigError, match=refusal):
            cuda.probe()
        with pytest.raises(ConfigError, match=refusal):
            cuda.load(Part("", [], []), Placement(Device("cuda"), cores=[]))
