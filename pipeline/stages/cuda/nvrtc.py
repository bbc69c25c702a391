"""Compiles CUDA text. This needs no GPU and no driver."""

from cupy.cuda import nvrtc

_OPTIONS = "--std=c++17", "-w", "--fmad=false"  # see `dialects` for the last


def version() -> str:
    return "NVRTC {}.{}".format(*nvrtc.getVersion())


def architectures() -> tuple[int, ...]:
    """The architectures that NVRTC compiles for, such as 75 for sm_75."""
    return tuple(nvrtc.getSupportedArchs())


def compile_for(architecture: str, text: str) -> bytes:
    program = nvrtc.createProgram(text, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}", *_OPTIONS])
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops the last byte, as of a string
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program) or error) from error
    finally:
        nvrtc.destroyProgram(program)
