"""Generation over gRPC."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import grpc
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from stageline.client import AsyncClient, Client, InputError, PipelineStopped, Token
from stageline.common.errors import NotAuthenticated
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.pipeline_pb2_grpc import PipelineStub
from tests.pipeline.runtime.test_interrupts import ctrl_c
from tests.support.decoders import VOCABULARY, chat_ids, plain_loop, text_of, write_decoder
from tests.support.observe import eventually, metric, paused, pids
from tests.support.serving import Relay, Server, code, serving, with_limit
from tests.test_client_interrupts import every_line

CONTEXT, CALLS = 4096, 4
TOKEN = (("authorization", "Bearer secret"),)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("decoder"), layers=1, context=CONTEXT)


def configured(path):
    return {"name": "tiny", "model": str(path), "generate": {"max_sequences": 2}}


@pytest.fixture(scope="module")
def server(tmp_path_factory, path):
    folder, command = tmp_path_factory.mktemp("server"), with_limit("limits", "MAX_CALLS", CALLS)
    (folder / "token").write_text("secret")
    config = configured(path) | {"server": {"token_file": "token"}}
    with closing(Server(folder, config, command)) as started:
        yield started.ready()


@pytest.fixture
def client(server):
    with Client(server.address, token="secret") as connected:
        yield connected


def ids(tokens):
    return [token.id for token in tokens]


def generated(server):
    return metric(server.metrics(), "tokens_total", kind="generated")


def settle(server):
    eventually(lambda: metric(server.metrics(), "sequences") == 0)


def test_generation_is_the_same_here_and_there(connect, path):
    calls = connect(configured(path))
    model = {"max_context": CONTEXT, "max_sequences": 2, "vocabulary": VOCABULARY, "chat": True}
    assert calls.describe()["generate"] == model and "state" not in calls.describe()
    right = plain_loop(path, "Hello", 12)
    tokens = list(calls.generate("Hello", max_tokens=12))
    assert tokens == [Token(id, chr(id)) for id in right[:-1]] + [
        Token(right[-1], chr(right[-1]), "length")
    ]
    assert ids(calls.generate(list(b"Hello"), max_tokens=12)) == right
    messages = [{"role": "user", "content": "día"}]
    assert ids(calls.generate(messages, max_tokens=5)) == plain_loop(path, chat_ids(messages), 5)
    text, stopped = text_of(right), list(calls.generate("Hello", stop=text_of(right[6:8])))
    assert "".join(token.text for token in stopped) == text.partition(text[6:8])[0]
    assert stopped[-1].finish_reason == "stop"
    sampled = [ids(calls.generate("a", max_tokens=9, temperature=3, seed=s)) for s in (0, 0, 1)]
    assert sampled[0] == sampled[1] != sampled[2]

    for problem, prompt, options in [
        ("context", "a" * (CONTEXT + 1), {}),
        ("context", "a", {"max_tokens": CONTEXT}),
        (str(VOCABULARY), [VOCABULARY], {}),
        ("top_p", "a", {"top_p": 2}),
        ("timeout", "a", {"timeout": -1}),
    ]:
        with pytest.raises(InputError, match=problem):
            calls.generate(prompt, **options)
    with pytest.raises(InputError, match=r"generate\(\)"):
        calls.infer({})
    with pytest.raises(InputError):
        calls.sequence()
    with paused(pids(calls)[0]):
        late = calls.generate("a", timeout=0.3)
        with pytest.raises(TimeoutError):
            next(late)

    with paused(pids(calls)[0]):
        unread = calls.generate("Hello", max_tokens=12)
    calls.stop()
    assert ids(unread) == right
    with pytest.raises(PipelineStopped):
        calls.generate("a")


def test_more_answers_than_the_server_has_calls_for_wait_their_turn(client, path):
    prompts = [f"prompt {i}" for i in range(2 * CALLS)]
    right = [plain_loop(path, prompt, 20) for prompt in prompts]
    unread = [client.generate(prompt, max_tokens=20) for prompt in prompts]
    assert list(map(ids, unread)) == right
    with ThreadPoolExecutor(len(prompts)) as threads:
        assert list(threads.map(lambda p: ids(client.generate(p, max_tokens=20)), prompts)) == right


def test_a_reader_that_leaves_frees_its_place(server, client):
    before = generated(server)
    with paused(pids(client)[0]):
        client.generate("dropped")
        client.generate("closed").close()
        with Client(server.address, token="secret") as other:
            orphan = other.generate("orphaned")
        with pytest.raises(PipelineStopped, match="closed"):
            next(orphan)
        with (
            closing(Relay(server.address)) as relay,
            Client(relay.address, token="secret") as other,
        ):
            relay.lose_reply.set()
            with pytest.raises(PipelineStopped):
                other.generate("vanished")
    for _ in client.generate("left"):
        break
    settle(server)
    assert generated(server) - before < CONTEXT / 2


def test_ctrl_c_at_any_line_leaves_no_answer_running(server, client):
    with paused(pids(client)[0]):
        for interrupted in every_line(ctrl_c):
            with interrupted, suppress(KeyboardInterrupt):
                client.generate("a").close()
        settle(server)


def test_a_reader_that_stops_holds_up_nobody(server, client, path):
    no_room = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64)]
    with grpc.insecure_channel(server.address, no_room) as channel:
        request, stub = pb.GenerateRequest(text="a", max_tokens=100), PipelineStub(channel)
        assert code(stub.Generate, request) == "UNAUTHENTICATED"
        stalled = [stub.Generate(request, metadata=TOKEN) for _ in range(2)]
        assert not any(next(call).tokens for call in stalled)
        assert ids(client.generate("b", max_tokens=5)) == plain_loop(path, "b", 5)
        assert serving(server.address)
        for call in stalled:
            assert [t.id for message in call for t in message.tokens] == plain_loop(path, "a", 100)
    with pytest.raises(NotAuthenticated):
        server.client().generate("a")


def test_the_asyncio_client(server, client, path):
    async def read(tokens):
        return [token.id async for token in tokens]

    async def main():
        async with AsyncClient(server.address, token="secret") as calls:
            answers = await asyncio.gather(*(read(calls.generate(p, max_tokens=9)) for p in "abc"))
            assert answers == [plain_loop(path, prompt, 9) for prompt in "abc"]
            with pytest.raises(InputError, match="context"):
                await read(calls.generate("a", max_tokens=CONTEXT))

            before = generated(server)
            with paused(pids(client)[0]):
                calls.generate("dropped")
                closed, cancelled = calls.generate("closed"), calls.generate("cancelled")
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(read(cancelled), 0.1)
                await closed.aclose()
            async for _ in calls.generate("left"):
                break
            assert await read(closed) == []
            settle(server)
            assert generated(server) - before < CONTEXT / 2

    asyncio.run(main())


def test_kserve_is_refused_by_name(server):
    with (
        triton.InferenceServerClient(server.address) as nvidia,
        pytest.raises(InferenceServerException, match=r"INVALID_ARG.*'tiny' generates text"),
    ):
        nvidia.infer("tiny", [], headers=dict(TOKEN))


def test_draining_delivers_whole_answers_and_an_answer_that_is_cut_short_fails(serve, path):
    server = serve(configured(path))
    client, right = server.client(), plain_loop(path, "a", 30)
    with paused(worker := pids(client)[0]):
        whole, cut = client.generate("a", max_tokens=30), client.generate("b")
        server.process.terminate()
        eventually(lambda: not serving(server.address))
    assert ids(whole) == right
    with paused(worker):
        server.process.terminate()  # a second signal does not wait
        with pytest.raises(PipelineStopped):
            list(cut)
