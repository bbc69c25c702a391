"""The links to and between real `stageline worker`s. Only a proxy's own limit is relied on."""

from contextlib import closing
from itertools import permutations

import pytest

from stageline.common.errors import Unavailable
from stageline.pipeline.core.plan import Host
from stageline.pipeline.planner import network
from stageline.pipeline.planner.network import measure_network, remembered_network
from tests.support.observe import children
from tests.support.serving import Relay

RATE = 5e6


def test_each_direction_is_measured_and_hosts_that_refuse_each_other_are_relayed(
    serve_worker, tmp_path, monkeypatch
):
    monkeypatch.setattr(network, "_ENOUGH_DELAYS", 0)  # or a stall would look like a long link
    (other := tmp_path / "other").write_text("another")
    workers = serve_worker(), serve_worker(), serve_worker("--token-file", other)
    with closing(Relay(workers[1].address, bytes_per_second=RATE)) as relay:
        a, b = Host(workers[0].address, tmp_path / "token"), Host(relay.address, tmp_path / "token")
        c = Host(workers[2].address, other)
        found = measure_network(permutations([a, a, b, c], 2))
    assert set(found.links) == {*permutations([None, a, b], 2), (None, c), (c, None)}
    assert found.route((a, c)) == [(a, None), (None, c)] and not found.route((a, a))
    for ends in (None, b), (b, None), (a, b), (c, b):
        assert found.period(ends, RATE) > 0.5
    assert relay.sent < 5e6, "a slow link gets only small loads"
    assert not any(children(worker.process.pid) for worker in workers)


def test_a_start_measures_its_links_once_and_none_within_a_machine(
    serve_worker, tmp_path, monkeypatch
):
    host = Host(serve_worker().address, tmp_path / "token")
    first = remembered_network([(None, host)])
    monkeypatch.setattr(network, "measure_network", pytest.fail)
    assert remembered_network([(None, host), (host, host)]) == first
    assert not remembered_network([(host, host), (None, None)]).links


def test_a_host_that_goes_while_it_is_measured_is_named(serve_worker, tmp_path, monkeypatch):
    worker, measure = serve_worker(), network._seconds_per_piece
    monkeypatch.setattr(
        network, "_seconds_per_piece", lambda *a: worker.process.kill() or measure(*a)
    )
    for _ in "while", "before":
        with pytest.raises(Unavailable, match=f"cannot measure the links: .*{worker.address}"):
            measure_network([(None, Host(worker.address, tmp_path / "token"))])


def test_a_link_can_be_measured_with_a_stage_at_its_end_as_on_ray(serve_worker, tmp_path):
    with closing(Relay(serve_worker().address, bytes_per_second=10 * RATE)) as relay:
        speed = network._measure_cluster(Host(relay.address, tmp_path / "token"))
    assert speed.delay > 0 and speed.seconds_per_byte * 10 * RATE > 0.5
