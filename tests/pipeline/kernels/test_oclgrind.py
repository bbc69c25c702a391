import shutil
from pathlib import Path

import pytest

from tests.conftest import missing
from tests.support.observe import run_tests


@pytest.mark.opencl
def test_no_kernel_overruns_a_buffer_or_races():
    if not shutil.which("oclgrind"):
        missing("Oclgrind is not installed")
    # Oclgrind's own level optimizes for size, which drivers do not. There, LLVM drops the tail of a
    # vectorized loop, and reads past its end instead.
    oclgrind = "oclgrind", "--data-races", "--build-options", "-O2"
    run_tests(Path(__file__).with_name("under_oclgrind.py"), *oclgrind)
