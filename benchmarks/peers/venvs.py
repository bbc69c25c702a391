"""The peers' own environments, in `.peers`."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

HOME = Path(__file__).parents[2] / ".peers"
PROGRAMS = Path(__file__).with_name("programs")  # what runs in them
PEERS = {
    "mosec": ["mosec==0.9.8"],
    "triton": ["nvidia-pytriton==0.7.0", "numpy<2"],
    "genai": ["onnxruntime-genai==0.18.0"],
    "gguf": ["gguf==0.19.0"],
}


def install(*names: str) -> None:
    for name in names:
        wanted = [*PEERS[name], f"onnxruntime=={version('onnxruntime')}"]
        stamp = HOME / name / "installed"
        if not stamp.exists() or stamp.read_text() != str(wanted):
            print(f"Installing {', '.join(wanted)}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", "--clear", HOME / name], check=True)
            subprocess.run([python(name), "-m", "pip", "install", "-q", *wanted], check=True)
            stamp.write_text(str(wanted))


def python(name: str) -> Path:
    return HOME / name / "bin/python"


def packages(name: str) -> Path:
    return next((HOME / name).glob("lib/python*/site-packages"))
