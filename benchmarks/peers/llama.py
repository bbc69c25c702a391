"""conda-forge's llama.cpp, and SmolLM2 for it in Q4_0, both in `.peers`."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.peers import venvs
from examples import smollm

HOME = venvs.HOME / "llama.cpp"
MODEL, PROGRAM = HOME / "smollm.gguf", HOME / "bin/llama-batched-bench"
PACKAGE = "llama.cpp=9222=cpu*"


def install() -> None:
    """Does nothing without micromamba."""
    if MODEL.exists() or not shutil.which("micromamba"):
        return
    print(f"Installing {PACKAGE}", file=sys.stderr)
    channel = "--override-channels", "--channel", "conda-forge"
    _run("micromamba", "create", "--yes", "--prefix", HOME, *channel, PACKAGE)
    venvs.install("gguf")
    with tempfile.TemporaryDirectory() as folder:
        weights, fp32, int4 = (Path(folder, name) for name in ("weights.npz", "fp32", "int4"))
        np.savez(weights, **smollm.pretrained())
        files = map(smollm.download, ["config.json", "tokenizer.json"])
        _run(venvs.python("gguf"), venvs.PROGRAMS / "to_gguf.py", weights, *files, fp32)
        # Without --pure the head would keep 8 bits, and be slower than ours.
        _run(HOME / "bin/llama-quantize", "--pure", fp32, int4, "Q4_0")
        shutil.move(int4, MODEL)


def seconds(program: Path, sequences: int, prompt: int, steps: int) -> tuple[float, float]:
    """For random prompts of that length, and for the steps after them, by its own benchmark."""
    context = sequences * max(prompt + steps, 16)  # its own warm-up takes 16 tokens
    sizes = "-npl", sequences, "-npp", prompt, "-ntg", steps, "-c", context
    options = "--offline", "--threads", 2, "--output-format", "jsonl"
    shown = _run(program, "--model", MODEL, *sizes, *options)
    (figures,) = (json.loads(line) for line in shown.splitlines() if line.startswith("{"))
    return figures["t_pp"], figures["t_tg"]


def _run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout
