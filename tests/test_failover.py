"""A client waits through a restart, and goes on to another server."""

import asyncio
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from stageline.client import AsyncClient, Client, PipelineStopped
from stageline.client.connection import NotReached, Rpc
from tests.server.test_sequences import append
from tests.server.test_sequences import configured as digits
from tests.support.decoders import plain_loop, write_decoder
from tests.support.models import lookup_config
from tests.support.observe import counted, eventually, metric, paused, pids

ONE = {"i": [1]}


def test_calls_with_a_timeout_wait_through_a_restart(serve, tmp_path):
    first = serve(lookup_config(tmp_path))
    client, over, answered = first.client(), threading.Event(), []

    def call(timeout):
        while not over.is_set():
            answered.append(client.infer(ONE, timeout=timeout)[0].item())

    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        stack.callback(over.set)
        callers = [threads.submit(call, timeout) for timeout in (60, 60, 60, math.inf)]
        eventually(lambda: answered)
        first.process.terminate()
        assert first.process.wait(30) == 0
        for timeout in None, 0.2:
            with pytest.raises(PipelineStopped, match="cannot reach"):
                client.infer(ONE, timeout=timeout)
        second = serve(lookup_config(tmp_path, server={"listen": first.address}))
        eventually(lambda: counted(second, "ok") > 20)
    assert [each.result() for each in callers] == [None] * 4 and set(answered) == {20}


def close_under_load(grace):
    """Each caller's error, and whether a handler had been given the call that got it."""
    seen, numbers, over = set(), itertools.count(), threading.Event()

    def handle(request, context):
        seen.add(request)
        over.wait(0 if grace else 30)
        return b""

    def call():
        while True:
            try:
                connection.call(Rpc("Run", request := b"%d" % next(numbers)))
            except PipelineStopped as error:
                return error, request

    handlers = {"Run": grpc.unary_unary_rpc_method_handler(handle)}
    service = grpc.method_handlers_generic_handler("stageline.v1.Pipeline", handlers)
    with ThreadPoolExecutor(32) as threads:
        server = grpc.server(threads, [service])
        connection = Client(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")._servers.all[0]
        server.start()
        callers = [threads.submit(call) for _ in range(12)]
        eventually(lambda: len(seen) >= 12)
        server.stop(grace).wait()
        over.set()
    connection.close("")
    return [(error, request in seen) for error, request in (each.result() for each in callers)]


def test_a_call_that_meets_a_closing_port_may_be_sent_again_unless_a_handler_has_had_it():
    def meets_one():
        errors = close_under_load(grace=30)
        assert all(isinstance(error, NotReached) and not seen for error, seen in errors)
        return any("CANCELLED" in str(error) for error, _ in errors)

    eventually(meets_one)
    assert all(seen and not isinstance(error, NotReached) for error, seen in close_under_load(0))


def test_every_kind_of_call_passes_over_a_server_that_is_away_or_draining(serve, tmp_path):
    draining, live = (serve(lookup_config(tmp_path)) for _ in range(2))
    (owed := draining.client()).set_input("i", [1])
    owed.run()
    draining.process.terminate()
    eventually(lambda: draining.probe("/ready") == 503)
    addresses = [f"unix:{tmp_path}/away", draining.address, live.address]

    def in_steps(client):
        client.set_input("i", [1])
        client.run()
        return client.get_output()

    for call in lambda c: c.infer(ONE), lambda c: next(c.stream([ONE])), in_steps:
        with Client(addresses) as client:
            assert call(client)[0] == 20

    async def ask():
        async with AsyncClient(addresses) as client:
            return await client.infer(ONE)

    assert asyncio.run(ask())[0] == 20


def test_a_request_that_may_have_been_accepted_goes_nowhere_else(serve, tmp_path):
    first, second = (serve(lookup_config(tmp_path)) for _ in range(2))
    with Client([first.address, second.address]) as client, ThreadPoolExecutor() as threads:
        with paused(pids(client)[0]):
            call = threads.submit(client.infer, ONE, timeout=30)
            eventually(lambda: metric(first.metrics(), "requests_in_flight") == 1)
            first.process.kill()
            assert isinstance(call.exception(), PipelineStopped)
        assert metric(second.metrics(), "requests_total") == 0
        assert client.infer(ONE)[0] == 20


def test_a_sequence_stays_on_its_server(serve, tmp_path):
    config = digits(tmp_path)
    config["state"]["max_sequences"] = 1
    servers = [serve(config) for _ in range(2)]
    with Client([each.address for each in servers]) as client:
        one, other = client.sequence(), client.sequence()
        assert [append(each, i) for i, each in enumerate([one, other] * 2, 1)] == [1, 2, 13, 24]
    assert [metric(each.metrics(), "sequences") for each in servers] == [0, 0]


def test_a_question_that_waits_on_a_server_that_drains_goes_to_the_next(serve, tmp_path):
    path = write_decoder(tmp_path / "decoder", layers=1)
    first, second = (serve({"model": str(path), "generate": {"max_sequences": 1}}) for _ in "12")
    with Client([first.address, second.address]) as client:
        with paused(pids(client)[0]):
            begun, waiting = (client.generate("Hello", max_tokens=5) for _ in range(2))
            first.process.terminate()
            assert [token.id for token in waiting] == plain_loop(path, "Hello", 5)
        assert [token.id for token in begun] == plain_loop(path, "Hello", 5)
