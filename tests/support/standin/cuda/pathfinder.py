import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from cupy.cuda.nvrtc import build


@cache
def load_nvidia_dynamic_lib(name):
    if name != "cublasLt":
        return None
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
    file.write(build(Path(__file__).with_name("cublaslt.cpp").read_text())[0])
    file.flush()
    return SimpleNamespace(abs_path=file.name, file=file)
