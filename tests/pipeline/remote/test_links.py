"""Tensors between two real `stageline worker` processes."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest

from stageline.pipeline import StageError
from tests.support.links import certify
from tests.support.observe import eventually, metric, pids
from tests.support.serving import Relay, WorkerServer

SIZE = 4096
BYTES = 4 * SIZE

# The last stage reads what every other has made.
CHAIN = "g (float[{}] x) => (y) {{ a = Neg(x) b = Add(a, a) c = Abs(b) y = Sum(a, b, c, c) }}"


def check(pipeline, count=100, during=lambda n: None):
    items = ({"x": np.full(SIZE, n, np.float32)} for n in range(count))
    for n, result in zip(range(count), pipeline.stream(items), strict=True):
        assert (result[0] == n).all()
        during(n)


@pytest.fixture
def linked(start, serve_worker, model):
    """Starts stages on two hosts, of which the second is behind a relay that knows the first."""
    with ExitStack() as stack:

        def started(hosts, flags=(), barred=False, size=SIZE, **workers):
            first, second = serve_worker(*flags), serve_worker(*flags)
            relay = stack.enter_context(closing(Relay(second.address, peer=first.process.pid)))
            stages = [*({"until": name} for name in "abc"[: len(hosts) - 1]), {}]
            config = {"model": str(model(CHAIN.format(size))), "stages": stages}
            for stage, host in enumerate(hosts):
                if host:
                    config = first.hosting(config, stage, [first, relay][host - 1].address)
            config["workers"] |= workers
            if barred:
                stack.enter_context(relay.barring())
            stack.callback((pipeline := start(config)).stop, timeout=0)
            if not barred:
                eventually(
                    lambda: pipeline.infer({"x": np.ones(size)}) and relay.sent_by_peer > BYTES
                )
            return pipeline, first, relay

        yield started


def traffic(pipeline, relay):
    """Tensors for each request that reach the second host: from the first, and from the front."""
    peer, total = relay.sent_by_peer, relay.sent
    check(pipeline)
    peer, total = relay.sent_by_peer - peer, relay.sent - total
    return [round(each / (100 * BYTES)) for each in (peer, total - peer)]


@pytest.mark.parametrize(
    ("hosts", "tensors"), [([1, 2, 2, 2], [1, 0]), ([1, 2, 1, 2], [2, 0]), ([0, 1, 0, 2], [1, 2])]
)
def test_each_tensor_goes_once_and_straight_to_each_host_that_needs_it(linked, hosts, tensors):
    pipeline, _, relay = linked(hosts)
    assert traffic(pipeline, relay) == tensors


def test_hosts_use_tls_with_each_other(linked, tmp_path):
    authority, own = certify(tmp_path, "127.0.0.1")
    (tmp_path / "ca.pem").write_bytes(authority)
    pipeline, _, relay = linked([1, 2], ["--cert", own, "--key", own], ca=tmp_path / "ca.pem")
    assert traffic(pipeline, relay) == [1, 0]


def test_the_front_relays_between_hosts_that_cannot_meet_and_says_so_once(linked, caplog):
    pipeline, first, relay = linked([1, 2], barred=True)
    assert traffic(pipeline, relay) == [0, 1]
    eventually(lambda: "relays" in caplog.text)
    (warning,) = (each for each in caplog.messages if "relays" in each)
    assert f"the link from {first.address} to {relay.address}" in warning


def test_a_link_that_is_cut_and_comes_back_loses_nothing(linked):
    pipeline, _, relay = linked([1, 2, 1, 2])
    with ExitStack() as stack:
        check(pipeline, 200, lambda n: n == 50 and stack.enter_context(relay.barring()))
        assert traffic(pipeline, relay) == [0, 2]
    eventually(lambda: traffic(pipeline, relay) == [2, 0])
    assert metric(pipeline.metrics(), "worker_restarts_total") == 0
    victims = dict(zip((20, 120, 220, 320), pids(pipeline), strict=True))
    check(pipeline, 400, lambda n: n in victims and os.kill(victims[n], signal.SIGKILL))


def test_outputs_that_are_too_large_for_a_link_fail_their_request_alone(start, model, tmp_path):
    patch = "from stageline.pipeline.remote import frames; frames.MAX_BYTES = 1000"
    command = [sys.executable, "-c", f"{patch}; from stageline.cli.main import main; main()"]
    path = model("g (int64[1] n) => (int64[N] y) { y = Expand(n, n) }")
    with closing(WorkerServer(tmp_path, command=command)) as worker:
        pipeline = start(worker.hosting({"model": str(path), "stages": [{}]}, 0))
        with pytest.raises(StageError, match="its outputs cannot be sent: tensors of 1,600 bytes"):
            pipeline.infer({"n": [200]})
        assert pipeline.infer({"n": [2]})[0].tolist() == [2, 2]
        assert metric(pipeline.metrics(), "worker_restarts_total") == 0


def test_a_request_that_returns_to_a_host_survives_a_death_there(start, serve_worker, model):
    path = model("""g (int64[N] x) => (y) {
        a = Cast<to=8>(x) b = Cast<to=7>(a) c = Neg(b) y = Add(c, c) }""")
    worker, stages = serve_worker(), [*({"name": each, "until": each} for each in "abc"), {}]
    pipeline = start(worker.hosting(worker.hosting({"model": str(path), "stages": stages}, 1), 3))
    with ThreadPoolExecutor() as pool:
        os.kill(last := pids(pipeline)[3], signal.SIGSTOP)
        answer = pool.submit(pipeline.infer, {"x": [21]})
        eventually(lambda: metric(pipeline.metrics(), "stage_runs_total", stage="c") == 1)
        os.kill(last, signal.SIGKILL)
        assert answer.result()[0] == -42


def test_cancelled_requests_do_not_pile_up_before_a_slow_link(linked):
    pipeline, _, relay = linked([1, 2], size=(size := 1 << 20))
    before, inputs = relay.sent_by_peer, {"x": np.ones(size, np.float32)}
    with relay.stalling():
        for _ in range(40):
            with suppress(TimeoutError):
                pipeline.infer(inputs, timeout=0.05)
    assert (pipeline.infer(inputs)[0] == 1).all()
    assert (relay.sent_by_peer - before) / (4 * size) < 15
