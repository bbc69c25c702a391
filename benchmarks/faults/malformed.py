"""Messages that are wrong in every way, to every call that reads one."""

import random
from collections import Counter
from contextlib import closing
from pathlib import Path

import grpc

from stageline.proto import pipeline_pb2 as pb
from tests.support.models import lookup_config
from tests.support.observe import metric
from tests.support.serving import Server, tensor

_CARRIERS = {
    "Infer": pb.InferRequest,
    "InferEach": pb.InferRequest,
    "SetInput": pb.SetInputRequest,
    "Stream": pb.StreamRequest,
}
_METHODS = [*_CARRIERS, "Run", "GetOutput", "Stop", "Describe"]


def _bad_tensor(chance: random.Random) -> pb.Tensor:
    """The model takes `i`, a row of integers."""
    size = chance.choice([-1, 0, 2, 2**31, 2**40, 2**63 - 1, -(2**63)])
    changes = [
        {"name": chance.choice(["", "I", "../i", "i\0", "é" * 5000])},
        {"dtype": chance.choice([0, pb.FLOAT64, pb.BOOL, pb.STRING, 14, 2**31 - 1, -1])},
        {"shape": [size]},
        {"shape": [size, 0], "data": b""},
        {"shape": [1] * chance.choice([0, 2, 33, 10_000])},
        {"data": chance.randbytes(chance.choice([0, 1, 7, 9, 100_000]))},
        {"piecewise_bytes": chance.choice([1, 8, 100_000])},
    ]
    right = {"name": "i", "dtype": pb.INT64, "shape": [1], "data": b"\1" * 8}
    return pb.Tensor(**right | chance.choice(changes))


def _bad_call(chance: random.Random) -> tuple[str, bytes]:
    method = chance.choice(list(_CARRIERS))
    match chance.randrange(5):
        case 0:  # no field has the number 0
            return chance.choice(_METHODS), b"\0" + chance.randbytes(chance.randrange(200))
        case 1:
            return chance.choice(["Infer", "Stream", "Run"]), chance.randbytes(chance.randrange(50))
        case 2:
            whole = _CARRIERS[method](inputs=[tensor(1)]).SerializeToString()
            return method, whole[: chance.randrange(1, len(whole))]
        case _:
            return method, _CARRIERS[method](inputs=[_bad_tensor(chance)]).SerializeToString()


def malformed(folder: Path, count: int) -> dict[str, object]:
    chance, statuses = random.Random(0), Counter[str]()
    with closing(Server(folder, lookup_config(folder))) as server:
        with grpc.insecure_channel(server.ready().address) as channel:
            for _ in range(count):
                method, message = _bad_call(chance)
                call = channel.stream_stream(f"/stageline.v1.Pipeline/{method}")
                try:
                    (reply,) = call(iter([message]), timeout=30)
                except grpc.RpcError as failure:
                    statuses[failure.code().name] += 1
                else:
                    error = pb.StreamResponse.FromString(reply).error
                    assert method == "Stream" and error.kind == error.INPUT, (method, message)
                    statuses["An error within its stream"] += 1
        assert server.client().infer({"i": [1]})[0] == 20
        assert not metric(server.metrics(), "worker_restarts_total")
    assert statuses.keys() <= {"INVALID_ARGUMENT", "NOT_FOUND", "An error within its stream"}
    return dict(statuses)
