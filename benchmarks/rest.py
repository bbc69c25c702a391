"""Binary KServe over HTTP, against gRPC's `Infer` on the same server, and against mosec.

Each has 16 threads that make one call after another, as leanly as Python can.
"""

import argparse
import http.client
import json
import statistics
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import grpc
import numpy as np

from benchmarks.isolation import isolate
from benchmarks.load import IN_FLIGHT, Load
from benchmarks.peers import clients, servers, venvs
from benchmarks.peers.cut import cut
from benchmarks.plain import right_answer
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.served import Call, rate, serving
from benchmarks.workloads import SHAPES, Request, Workload, chain, chain_config
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.messages import read_result
from stageline.proto.writer import MessageWriter

HTTP, LENGTH = "127.0.0.1:8000", "Inference-Header-Content-Length"


def over_http(connection: http.client.HTTPConnection, request: Request) -> Call:
    ((name, x),) = request.items()
    sizes = {"shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    head = {"inputs": [{"name": name, "datatype": "FP32", **sizes}]}

    def call() -> np.ndarray:
        text = json.dumps(head | {"parameters": {"binary_data_output": True}}).encode()
        connection.request("POST", "/v2/models/chain/infer", text + x.data, {LENGTH: len(text)})
        body, split = (response := connection.getresponse()).read(), int(response.headers[LENGTH])
        return np.ndarray(json.loads(body[:split])["outputs"][0]["shape"], x.dtype, body, split)

    return call


def over_grpc(channel: grpc.Channel, request: Request) -> Call:
    """A call for each request, written and read as `AsyncClient` does."""
    infer = channel.unary_unary("/stageline.v1.Pipeline/Infer", None, pb.Result.FromString)
    write = partial(MessageWriter.of, pb.InferRequest(), "inputs", request.items())
    return lambda: read_result(infer(write().join()))[0]


def compare(workload: Workload, folder: Path, rounds: int, seconds: float) -> None:
    config = chain_config(workload) | {"name": "chain", "server": {"http": HTTP}}
    ((name, x),), right = workload.request.items(), right_answer(workload)
    with ExitStack() as stack:
        enter = stack.enter_context
        channel = enter(grpc.insecure_channel(enter(serving(config))))
        connections = [enter(closing(http.client.HTTPConnection(HTTP))) for _ in range(IN_FLIGHT)]
        calls = {
            "HTTP": [over_http(each, workload.request) for each in connections],
            "gRPC": [over_grpc(channel, workload.request)] * IN_FLIGHT,
        }
        contenders = {way: partial(rate, own, right, seconds) for way, own in calls.items()}
        theirs = enter(servers.mosec(cut(workload, config, folder), 1))
        mosec = Load(clients.mosec(theirs, name, x, right.shape), right)
        rates = interleave(contenders | {"mosec": partial(mosec.rate, seconds)}, rounds)
    print(f"{workload.name}:", *(f"{n} {statistics.median(r):,.0f}/s" for n, r in rates.items()))
    print(
        f"  HTTP has {ratio(rates['HTTP'], rates['gRPC'])} of gRPC's rate (target: 0.8x),", end=""
    )
    print(f" and {ratio(rates['HTTP'], rates['mosec'])} of mosec's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each contender in a round")
    options = parser.parse_args()
    use_two_cores()
    isolate(lambda: venvs.install("mosec"))
    for shape in SHAPES.values():
        with tempfile.TemporaryDirectory() as folder:
            compare(chain(shape, Path(folder)), Path(folder), options.rounds, options.seconds)


if __name__ == "__main__":
    main()
