"""Measures the links between machines: the delay and the rate of each direction."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from stageline.common.errors import Unavailable
from stageline.pipeline.core.cache import cached
from stageline.pipeline.core.plan import Cluster, Device, Host, Part, Placement
from stageline.pipeline.partition.network import Ends, LinkSpeed, Network
from stageline.pipeline.probe.process import for_the_caller
from stageline.pipeline.remote.stage import RemoteStage
from stageline.pipeline.stages.stage import ArrayOutputs

_PINGS = 5
_PIECES = 8, 32, 128  # ever more are sent, until that takes long enough to tell the rate
_ENOUGH_SECONDS = 0.025
_ENOUGH_DELAYS = 16  # since TCP takes some round trips to reach its rate

# A model that costs next to nothing, in ONNX's text format.
NO_WORK = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Neg(x) }'
_ECHO_BYTES = 1 << 20

log = logging.getLogger(__name__)


def measure_network(pairs: Iterable[Ends]) -> Network:
    """The links that tensors would take between these pairs, and from each machine to this one."""
    pairs = _apart(pairs)
    sites = [*dict.fromkeys(site for pair in pairs for site in pair if site)]
    hosts = [site for site in sites if isinstance(site, Host)]
    between = [(a, b) for a, b in pairs if isinstance(a, Host) and isinstance(b, Host)]
    links = _measure_hosts(hosts, between) if hosts else {}
    speeds: dict[str, LinkSpeed] = {}  # by address
    for site in sites:
        if isinstance(site, Cluster):
            speeds[site.address] = speeds.get(site.address) or _measure_cluster(site)
            links[None, site] = links[site, None] = speeds[site.address]
    return Network(links)


def remembered_network(pairs: Iterable[Ends]) -> Network:
    """Like `measure_network`, but cached, so that the same start gets the same cuts."""
    if not (pairs := _apart(pairs)):
        return Network()
    sites = [None, *dict.fromkeys(site for pair in pairs for site in pair if site)]

    def measure() -> list[tuple[int, int, LinkSpeed]]:
        links = measure_network(pairs).links
        return [(sites.index(a), sites.index(b), speed) for (a, b), speed in links.items()]

    kept = cached(("links", [[*map(repr, pair)] for pair in pairs]), measure)
    return Network({(sites[a], sites[b]): LinkSpeed(*speed) for a, b, speed in kept})


def _apart(pairs: Iterable[Ends]) -> list[Ends]:
    return [pair for pair in dict.fromkeys(pairs) if Network().route(pair)]


def _measure_hosts(
    hosts: Sequence[Host], between: Sequence[tuple[Host, Host]]
) -> dict[Ends, LinkSpeed]:
    """Links between hosts are measured in rounds, in which each host has one in and one out."""
    from stageline.pipeline.remote.messages import PIECE_BYTES
    from stageline.pipeline.remote.pinger import Pinger  # it brings gRPC in

    def trip(ends: Ends, pieces: int) -> float:
        """From here and back, with a load on that link alone."""
        way = [*(site for site in ends if isinstance(site, Host)), None]
        return pinger.time([(each, pieces * (each == ends[1])) for each in way])

    def measure(group: Sequence[Ends]) -> None:
        """The delays first and one at a time, since anything else under way would add to them."""
        empty = [_least(partial(trip, ends, 0)) for ends in group]
        links.update(zip(group, [*pool.map(speed, group, empty)], strict=True))

    def speed(ends: Ends, empty: float) -> LinkSpeed:
        delay = empty / 2
        if all(ends):
            delay = max(0, empty - links[None, ends[0]].delay - links[ends[1], None].delay)
        return LinkSpeed(delay, _seconds_per_piece(partial(trip, ends), empty, delay) / PIECE_BYTES)

    links: dict[Ends, LinkSpeed] = {}
    try:
        with ThreadPoolExecutor(len(hosts)) as pool, closing(Pinger(hosts)) as pinger:
            for host in hosts:
                log.info("measuring the link to %s", host)
                measure([(None, host)])
                measure([(host, None)])
            log.info("measuring the links between the hosts")
            direct = pinger.connect(between)
            for shift in range(1, len(hosts)):
                ring = zip(hosts, [*hosts[shift:], *hosts[:shift]], strict=True)
                measure([pair for pair in ring if pair in direct])
    except OSError as error:
        raise Unavailable(f"cannot measure the links: {error}") from error
    return links


def _least(trip: Callable[[], float]) -> float:
    seconds = [trip(), trip()]
    while len(seconds) < _PINGS and sum(seconds) < _ENOUGH_SECONDS:
        seconds.append(trip())
    return min(seconds)


def _seconds_per_piece(trip: Callable[[int], float], empty: float, delay: float) -> float:
    for pieces in _PIECES:
        seconds = max(1e-6, min(trip(pieces), trip(pieces)) - empty)
        if seconds > max(_ENOUGH_SECONDS, _ENOUGH_DELAYS * delay):
            break
    return seconds / pieces


def _measure_cluster(site: Cluster) -> LinkSpeed:
    """With a stage that sends its input back."""

    def one_way(stage: RemoteStage, size: int) -> float:
        inputs, started = [np.ones(size // 4, "f")], time.monotonic()
        stage.run(inputs, ArrayOutputs())
        return (time.monotonic() - started - sum(stage.seconds)) / 2

    log.info("measuring the link to %s", site)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(NO_WORK), path := Path(folder, "echo.onnx"))
        part, there = Part(str(path), ["x"], ["y"]), Placement(Device("cpu", site=site), [])
        try:
            with closing(RemoteStage(site, part, there)) as stage:
                empty, full = (
                    min(one_way(stage, size) for _ in range(_PINGS)) for size in (4, _ECHO_BYTES)
                )
        except Exception as error:
            raise for_the_caller(error) from error
    return LinkSpeed(empty, max(1e-6, full - empty) / _ECHO_BYTES)
