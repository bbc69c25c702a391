"""Other OpenCL drivers. They lie in the virtual environment, where no other test finds them."""

import platform
import sys
from pathlib import Path

import pytest

from tests.conftest import missing
from tests.support.observe import run_tests


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel's driver is for x86-64")
@pytest.mark.parametrize("name", ["intel", "rusticl"])
def test_another_compiler_gives_the_same_results(name):
    if not (library := Path(sys.prefix, "drivers", f"{name}.so")).exists():
        missing("`make install-drivers` has not run")
    settings = f"OCL_ICD_VENDORS={library.resolve()}", "PYTEST_ADDOPTS=-k 'few and gpu'"
    run_tests(Path(__file__).with_name("on_a_driver.py"), "env", *settings)
