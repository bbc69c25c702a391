from pathlib import Path

import pytest

from tests.support.observe import run_tests, with_only_loopback


@pytest.mark.timeout(600)
def test_stages_run_on_a_real_ray_cluster():
    run_tests(Path(__file__).with_name("on_ray.py"), *with_only_loopback())
