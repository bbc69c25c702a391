import asyncio
from contextlib import aclosing, closing

import numpy as np
import pytest

from stageline.client import AsyncClient, InputError, NothingPending, PipelineStopped, StageError
from tests.support.models import lookup_config
from tests.support.observe import counted, eventually, metric, paused, pids
from tests.support.serving import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with closing(Server(folder, lookup_config(folder))) as started:
        yield started.ready()


def run(test, server):
    async def connected():
        async with AsyncClient(server.address) as client:
            await test(client, server)

    asyncio.run(connected())


class Learned:
    """As a PyTorch tensor is while it needs a gradient."""

    def __array__(self, *_, **__):
        raise RuntimeError("detach it first")

    def detach(self):
        return memoryview(np.array([4]))


def test_it_has_the_calls_and_errors_of_a_client(serve, tmp_path):
    async def test(client, server):
        results = await asyncio.gather(*(client.infer({"i": [n]}) for n in range(50)))
        assert [each["y"] for each in results] == list(range(10, 510, 10))
        assert (await client.infer({"i": Learned()}))[0] == 50
        for error, i in (StageError, [5000]), (InputError, [0.5]):
            with pytest.raises(error):
                await client.infer({"i": i})
        with pytest.raises(NothingPending):
            await client.get_output()
        assert await client.describe() == server.client().describe()
        assert metric(await client.metrics(), "requests_total", status="ok") == 51
        await client.set_input("i", [1])
        id = await client.run()
        await client.stop()
        assert server.process.wait(30) == 0 and (await client.get_output()).id == id
        with pytest.raises(PipelineStopped):
            await client.infer({"i": [1]})

    run(test, serve(lookup_config(tmp_path)))


def test_streams_take_either_kind_of_source_and_may_be_left(server):
    async def camera():
        yield {"i": [1]}
        await asyncio.Event().wait()

    async def test(client, server):
        items = [{"i": [n]} for n in (1, 5000, 2)]
        first, failed, last = [each async for each in client.stream(items, return_errors=True)]
        assert (first[0], failed.stage, last[0]) == (20, "look", 30)
        async with aclosing(client.stream(camera())) as results:
            assert (await anext(results))[0] == 20
        await asyncio.wait_for(asyncio.gather(*others(), return_exceptions=True), 10)

    def others():
        return asyncio.all_tasks() - {asyncio.current_task()}

    run(test, server)


def test_a_cancelled_call_blocks_no_loop_and_loses_no_result(server):
    async def test(client, server):
        await client.set_input("i", [1])
        before = counted(server, "cancelled")
        with paused(pids(server.client())[0]):
            id = await client.run()
            calls = [*map(asyncio.create_task, [client.get_output(), client.infer({"i": [2]})])]
            await asyncio.to_thread(
                eventually, lambda: metric(server.metrics(), "requests_in_flight") == 2
            )
            for call in calls:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call, 0.2)
            eventually(lambda: counted(server, "cancelled") > before)
        assert (await client.get_output()).id == id
        assert counted(server, "cancelled") == before + 1

    run(test, server)
