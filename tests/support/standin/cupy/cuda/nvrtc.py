"""g++ in place of NVRTC. A "cubin" is a shared library."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

# In later standards, <math.h> takes twice as long to compile.
_OPTIONS = "-std=gnu++14", "-Og", "-w", "-shared", "-fPIC"


class NVRTCError(RuntimeError):
    """A failed compilation."""


@cache
def build(code):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *_OPTIONS, "-x", "c++", "-", "-o", f"{folder}/out"]
        done = subprocess.run(command, input=code, text=True, capture_output=True)
        return None if done.returncode else Path(folder, "out").read_bytes(), done.stderr


def compileProgram(program, options):
    kernels = re.findall(
        r"^KERNEL\((\d+)\) void (\w+)(.*?)(?=^KERNEL|\Z)", program.text, re.M | re.S
    )
    exports = (
        f"EXPORT({name}, {count}, {int('BARRIER' in text)})" for count, name, text in kernels
    )
    harness = Path(__file__).with_name("threads.cpp").read_text()
    program.binary, program.log = build("\n".join([harness, program.text, *exports]))
    if program.binary is None:
        raise NVRTCError("NVRTC_ERROR_COMPILATION")


def createProgram(text, *_):
    return SimpleNamespace(text=text)


def getCUBIN(program):
    return program.binary


def getProgramLog(program):
    return program.log


def destroyProgram(program):
    pass


def getSupportedArchs():
    return 75, 80, 90  # like NVRTC 13, it has none before Turing


def getVersion():
    return 0, 0
