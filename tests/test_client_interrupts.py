"""Clients that are stopped at any line: by Ctrl-C, by a signal handler or by the collector."""

import asyncio
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest

from stageline.client import AsyncClient, Client, NothingPending, PipelineStopped
from stageline.proto.pieces import PIECE_BYTES
from tests.pipeline.runtime.test_interrupts import at_line, ctrl_c
from tests.support.models import lookup_config
from tests.support.observe import eventually, metric, paused, pids
from tests.support.serving import Server, with_limit

ONE, LARGE = {"i": [1]}, {"i": np.ones(PIECE_BYTES // 3, np.int64)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has room for so few sessions that one which is left behind will be noticed."""
    folder, command = tmp_path_factory.mktemp("server"), with_limit("sessions", "MAX_SESSIONS", 3)
    with closing(Server(folder, lookup_config(folder), command)) as started:
        yield started.ready()


@pytest.fixture
def client(server):
    with Client(server.address) as connected:
        connected.set_input("i", [1])
        yield connected


def every_line(action):
    """Contexts that do the action one line later each time, until the block has no such line."""

    @contextmanager
    def at(line):
        with at_line(line, action) as done:
            reached[:] = [done]
            yield done

    reached = [True]
    for line in itertools.takewhile(lambda _: reached[0], itertools.count()):
        yield at(line)
    assert line > 20


def run_and_fetch(client):
    client.set_input("i", [1])
    client.run()
    client.get_output()


def leave_a_stream(client):
    with closing(client.stream(itertools.repeat(ONE), max_in_flight=2)) as results:
        next(results)


CALLS = {
    "infer": lambda client: client.infer(ONE),
    "again": lambda client: [client.infer(each) for each in (ONE, LARGE)],  # on a kept call
    "run": run_and_fetch,
    "stream": lambda client: list(client.stream([ONE] * 3)),
    "left": leave_a_stream,
}


def readers():
    return [each for each in threading.enumerate() if each.name.startswith("stageline-stream")]


def assert_in_step(client):
    with suppress(NothingPending):
        while True:
            assert client.get_output()[0] == 20
    id = client.run()
    assert client.get_output(timeout=30).id == id
    assert client.infer({"i": [2]}, timeout=30)[0].tolist() == [30]


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_at_any_line_leaves_a_client_sound_for_every_thread(client, call):
    before = set(readers())
    with ThreadPoolExecutor(1) as other:
        for interrupted in every_line(ctrl_c):
            with interrupted, suppress(KeyboardInterrupt):
                CALLS[call](client)
            other.submit(assert_in_step, client).result(60)
    eventually(lambda: set(readers()) <= before)


def test_a_real_ctrl_c_cancels_the_request_that_it_waited_for(client):
    def cancelled():
        return metric(client.metrics(), "requests_total", status="cancelled")

    def interrupt():
        eventually(lambda: metric(client.metrics(), "requests_in_flight") == 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    eventually(lambda: metric(client.metrics(), "requests_in_flight") == 0)
    before = cancelled()
    with paused(pids(client)[0]), ThreadPoolExecutor(1) as other:
        other.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            client.infer(ONE)
        eventually(lambda: cancelled() == before + 1)
    signal.signal(signal.SIGUSR1, previous)


def test_a_stream_may_be_collected_at_any_line_of_another_call(client):
    before, streams = set(readers()), []
    for collected in every_line(lambda: streams.clear()):
        streams[:] = [client.stream(itertools.repeat(ONE), max_in_flight=2)]
        next(streams[0])
        with collected:
            assert client.infer({"i": [2]}, timeout=30)[0] == 30
    streams.clear()
    eventually(lambda: set(readers()) <= before)


@pytest.mark.parametrize("call", ["infer", "run", "stream"])
def test_a_signal_handler_may_close_a_client_at_any_line(server, call):
    clients = []
    for closed in every_line(lambda: clients[-1].close()):
        clients[:] = [Client(server.address)]
        with clients[0] as client:
            client.set_input("i", [1])
            with closed, suppress(PipelineStopped):
                CALLS[call](client)


def test_a_signal_handler_may_infer_at_any_line_and_each_call_gets_its_own_result(client):
    results = []
    for handled in every_line(lambda: results.append(client.infer({"i": [2]}, timeout=30)[0][0])):
        with handled:
            assert client.infer(ONE, timeout=30)[0] == 20
    assert set(results) == {30}


def test_a_signal_handler_may_fetch_at_any_line_and_each_result_comes_once(client):
    """As `stop` does. Another call stands in for it, since a server stops only once."""

    def fetch():
        fetched.append(client.get_output(timeout=30).id)

    for handled in every_line(fetch):
        ids, fetched = [client.run(), client.run()], []
        with handled as done:
            fetch()
        if not done:
            fetch()
        assert sorted(fetched) == ids


def test_ctrl_c_at_any_line_leaves_an_async_client_sound(server):
    async def calls(client):
        await client.infer(ONE)
        await client.run()
        await client.get_output()
        assert len([each async for each in client.stream([ONE] * 2)]) == 2

    async def assert_in_step(client):
        with suppress(NothingPending):
            while True:
                assert (await client.get_output())[0] == 20
        assert await client.run() == (await client.get_output(timeout=30)).id

    async def main():
        async with AsyncClient(server.address) as client:
            await client.set_input("i", [1])
            for interrupted in every_line(ctrl_c):
                with interrupted, suppress(KeyboardInterrupt):
                    await calls(client)
                await asyncio.wait_for(asyncio.create_task(assert_in_step(client)), 60)

    before = set(readers())
    asyncio.run(main())
    eventually(lambda: set(readers()) <= before)


def test_an_async_client_leaves_no_session_even_if_closing_is_cancelled(server):
    async def main():
        client = AsyncClient(server.address)
        await asyncio.gather(*(client.set_input("i", [1]) for _ in range(2)))  # each opens one
        ids = [await client.run() for _ in range(5)]
        results = await asyncio.gather(*(client.get_output() for _ in ids))
        assert [each.id for each in results] == ids
        closing = asyncio.create_task(client.close())
        await asyncio.sleep(0)
        closing.cancel()

    for _ in range(5):
        asyncio.run(main())
