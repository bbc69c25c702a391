from functools import cache

import pytest

from stageline.pipeline.planner import devices

find_devices_once = cache(devices.find_devices)


@pytest.fixture(autouse=True)
def quick(short_trials, monkeypatch):
    monkeypatch.setattr(devices, "find_devices", find_devices_once)


@pytest.fixture
def stageline(command):
    return command
