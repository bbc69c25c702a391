"""Servers for the tests that leave them as they found them."""

from contextlib import closing

import pytest

from tests.support.models import lookup_config
from tests.support.serving import Server


def started(tmp_path_factory, **keys):
    folder = tmp_path_factory.mktemp("server")
    with closing(Server(folder, lookup_config(folder, **keys))) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def default_server(tmp_path_factory):
    yield from started(tmp_path_factory)


@pytest.fixture(scope="module")
def strict_server(tmp_path_factory):
    settings = {"max_message": "1MiB", "max_buffered": "1MiB", "allow_stop": False}
    yield from started(tmp_path_factory, server=settings, queue={"unread": "4KiB"})
