"""Sequences over gRPC: from our clients, from any other, and from Triton's."""

import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from stageline.client import (
    AsyncClient,
    Client,
    InputError,
    PipelineFull,
    PipelineStopped,
    SequenceExpired,
    StageError,
)
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.messages import read_result
from stageline.proto.pipeline_pb2_grpc import PipelineStub
from tests.pipeline.runtime.test_interrupts import ctrl_c
from tests.support.models import write
from tests.support.observe import eventually, metric, paused, pids
from tests.support.serving import Relay, Server, code, tensor, with_limit
from tests.test_client_interrupts import every_line

# Each request appends a digit to the state, which so shows all that ran, and in what order.
MODEL = """g (int64[1] i, int64[1] old) => (int64[1] y, int64[1] new)
    <int64 ten = {10}, int64 limit = {1000000000000}> { digit = Gather(table, i)
    moved = Mul(old, ten) sum = Add(moved, digit) new = Mod(sum, limit) y = Identity(new) }"""
MOST = 4


def configured(folder):
    path = write(folder / "digits.onnx", MODEL, table=np.arange(10))
    return {"model": str(path), "state": {"tensors": {"old": "new"}, "max_sequences": MOST}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, command = tmp_path_factory.mktemp("digits"), with_limit("sequences", "MAX_ENDED", 8)
    with closing(Server(folder, configured(folder), command)) as started:
        yield started.ready()


@pytest.fixture(autouse=True)
def nothing_stays_open(request):
    yield
    if server := request.node.funcargs.get("server"):
        eventually(lambda: metric(server.metrics(), "sequences") == 0)


@pytest.fixture
def client(server):
    with Client(server.address) as connected:
        yield connected


def append(sequence, digit, **options):
    return sequence.infer({"i": [digit]}, **options)["y"].item()


def test_a_sequence_is_the_same_here_and_there(connect, tmp_path):
    calls = connect(configured(tmp_path))
    described = calls.describe()
    assert described["state"] == {"max_sequences": MOST, "idle_timeout": 600}
    assert [spec["name"] for spec in described["inputs"]] == ["i"] and "generate" not in described
    with pytest.raises(InputError, match=r"sequence\(\)"):
        calls.infer({"i": [1]})
    with pytest.raises(InputError, match="`generate"):
        calls.generate("a")

    with calls.sequence() as first, calls.sequence() as second:
        assert [append(first, 1), append(second, 2), append(first, 3)] == [1, 2, 13]
        requests = [{"i": [4]}, {"i": [50]}, {"old": [0]}, {"i": [5]}]
        answers = list(first.stream(requests, return_errors=True))
        assert list(map(type, answers[1:3])) == [StageError, InputError]
        assert answers[3].keys() == ["y"] and answers[3]["y"] == 1345
        with paused(pids(calls)[0]), pytest.raises(TimeoutError, match="no result in time"):
            append(second, 9, timeout=0.05)
        with ThreadPoolExecutor(4) as threads:
            numbers = sorted(threads.map(lambda _: append(second, 1), range(8)))
        assert numbers == [int("2" + "1" * n) for n in range(1, 9)]
        with calls.sequence(), calls.sequence(), pytest.raises(PipelineFull, match="max_sequences"):
            calls.sequence()
    first.close()
    with pytest.raises(SequenceExpired, match="closed"):
        append(first, 1)


def test_a_lost_reply_leaves_the_state_as_it_was(server):
    with closing(Relay(server.address)) as relay, Client(relay.address) as client:
        sequence = client.sequence()
        append(sequence, 1)
        relay.lose_reply.set()
        with pytest.raises(PipelineStopped):
            append(sequence, 9)

        def goes_on():
            with suppress(PipelineStopped):
                return append(sequence, 2) == 12 or pytest.fail("the lost request has counted")

        eventually(goes_on)


def test_ctrl_c_or_a_signal_handler_may_come_at_any_line(client):
    for interrupted in every_line(ctrl_c):
        with interrupted, suppress(KeyboardInterrupt), client.sequence():
            pass
        eventually(lambda: metric(client.metrics(), "sequences") == 0)
    with client.sequence() as sequence:
        append(sequence, 3)
        for handled in every_line(lambda: append(sequence, 2)):
            with handled as done:
                append(sequence, 1)
            assert str(append(sequence, 3)).endswith(("3123", "3213") if done else "313")


def test_a_call_that_comes_late_undoes_nothing(server):
    with grpc.insecure_channel(server.address) as channel:
        stub = PipelineStub(channel)
        id = stub.OpenSequence(pb.OpenSequenceRequest()).sequence

        def request(digit, **fields):
            return pb.InferRequest(inputs=[tensor(digit)], sequence=id, **fields)

        first = stub.Infer(request(1, follows=0))
        stub.Infer(request(9, follows=0))
        stub.Infer(request(2, follows=first.id))
        assert code(stub.Infer, request(9, follows=0)) == "INVALID_ARGUMENT"
        assert read_result(stub.Infer(request(3)))["y"] == 123
        stub.CloseSequences(pb.CloseSequencesRequest(sequences=["unknown", id, id]))
        assert code(stub.Infer, request(3)) == "NOT_FOUND"


def test_sequences_go_with_their_client_or_when_dropped_and_are_forgotten(server, client):
    with Client(server.address) as other:
        kept = [other.sequence() for _ in range(MOST)]
    with pytest.raises(PipelineStopped, match="closed"):
        append(kept[0], 1)
    append(client.sequence(), 1)
    eventually(lambda: metric(server.metrics(), "sequences") == 0)

    with client.sequence() as oldest:
        pass
    for _ in range(9):
        client.sequence().close()
    with pytest.raises(SequenceExpired, match=r"unknown.*open another"):
        append(oldest, 1)


def test_the_asyncio_client(server, client):
    async def digits():
        for digit in 3, 50, 4:
            yield {"i": [digit]}

    async def main():
        async with AsyncClient(server.address) as calls:
            async with calls.sequence() as sequence:
                await asyncio.gather(sequence.infer({"i": [1]}), sequence.infer({"i": [2]}))
                with paused(pids(client)[0]), pytest.raises(TimeoutError):
                    await asyncio.wait_for(sequence.infer({"i": [9]}), 0.05)
                answers = [each async for each in sequence.stream(digits(), return_errors=True)]
                assert isinstance(answers[1], StageError)
                assert [each["y"] async for each in sequence.stream([{"i": [5]}])] == [12345]
            with pytest.raises(SequenceExpired):
                await sequence.infer({"i": [1]})
            kept = await calls.sequence()
            assert (await kept.infer({"i": [7]}))["y"] == 7

    asyncio.run(main())


def inputs(*digits):
    given = triton.InferInput("i", [len(digits)], "INT64")
    return [given.set_data_from_numpy(np.array(digits))]


def triton_append(client, id, *digits, start=False, end=False):
    flags = {"sequence_id": id, "sequence_start": start, "sequence_end": end}
    return client.infer("digits", inputs(*digits), **flags).as_numpy("y").item()


@pytest.fixture
def nvidia(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


def test_triton_is_told_of_sequences_and_not_of_their_state(nvidia):
    assert {"sequence", "sequence(string_id)"} <= set(nvidia.get_server_metadata().extensions)
    metadata, config = nvidia.get_model_metadata("digits"), nvidia.get_model_config("digits").config
    tensors = *metadata.inputs, *metadata.outputs, *config.input, *config.output
    assert [each.name for each in tensors] == ["i", "y"] * 2
    assert config.sequence_batching.max_sequence_idle_microseconds == 600_000_000


def test_tritons_conventions(nvidia, client):
    def refused(problem, *arguments, **flags):
        with pytest.raises(InferenceServerException, match=problem):
            triton_append(nvidia, *arguments, **flags)

    assert [triton_append(nvidia, id, 1, start=True) for id in (7, "7")] == [1, 1]
    refused("INVALID_ARGUMENT.*'i'", 7, 1, 2, start=True, end=True)
    assert [triton_append(nvidia, 7, 2), triton_append(nvidia, "7", 3, end=True)] == [12, 13]
    with ExitStack() as stack:
        ours = [stack.enter_context(client.sequence()) for _ in range(MOST - 1)]
        refused("UNAVAILABLE.*max_sequences", 8, 1, start=True)
        refused("INVALID_ARGUMENT.*START", ours[0]._sequence.id, 1)
        assert triton_append(nvidia, 7, 4, start=True) == 4
    refused("INTERNAL", 7, 50, end=True)
    refused("INVALID_ARGUMENT.*sequence_end.*START", 7, 1)
    for id in 0, "x" * 129:
        refused("INVALID_ARGUMENT.*needs a `sequence_id`", id, 1, start=True)


def test_sequences_share_a_triton_stream_and_run_together(server, nvidia, client):
    answers = queue.SimpleQueue()
    nvidia.start_stream(lambda result, error: answers.put(error or result.as_numpy("y").item()))

    def send(id, digit, **flags):
        nvidia.async_stream_infer("digits", inputs(digit), sequence_id=id, **flags)

    ids = range(1, MOST + 1)
    with paused(pids(client)[0]):
        for id in ids:
            send(id, id, sequence_start=True)
        eventually(lambda: metric(server.metrics(), "requests_in_flight") == MOST)
    send(9, 1, sequence_start=True)
    for digit in 5, 50, 6:
        for id in ids:
            send(id, digit, sequence_end=digit == 6)
    send(1, 1)
    for id in range(10, 10 + 3 * MOST):
        send(id, 1, sequence_start=True, sequence_end=True)
    got = [answers.get(timeout=30) for _ in range(7 * MOST + 2)]
    nvidia.stop_stream()
    assert [each for each in got if type(each) is int] == [
        *(int(f"{id}{digits}") for digits in ("", "5", "56") for id in ids),
        *[1] * 3 * MOST,
    ]
    assert "max_sequences" in str(got[MOST]) and "START" in str(got[4 * MOST + 1])
