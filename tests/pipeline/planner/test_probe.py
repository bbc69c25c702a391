"""The probe's child process, after a call that went wrong."""

import os
import time

import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.probe.process import ProbeProcess


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [(time.sleep, 6, "did not finish in 4 s"), (os._exit, 3, "the process that ran it")],
    ids=["late", "dead"],
)
def test_the_next_call_gets_its_own_answer(function, argument, message):
    with ProbeProcess(timeout=4) as probe:
        with pytest.raises(ConfigError, match=message):
            probe.call(function, argument)
        assert probe.call(abs, -7) == 7
