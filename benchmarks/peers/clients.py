"""The leanest ordinary Python client of each server, as an `Exchange`."""

import http.client
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.load import Done, Exchange
from stageline.proto import pipeline_pb2 as pb
from stageline.proto import pipeline_pb2_grpc


def echo(address: str, x: np.ndarray) -> Exchange:
    return unparsed(grpc.insecure_channel(address).stream_stream("/Echo/Echo"), x)


def unparsed(call: Callable, x: np.ndarray) -> Exchange:
    """For a stream whose messages are the tensor's bytes, and come back."""
    return _over_a_stream(call, x.tobytes, lambda data: np.ndarray(x.shape, x.dtype, data))


def unshared(address: str, name: str, x: np.ndarray, shape: tuple) -> Exchange:
    """Stageline's generated stub, with one request in each message."""

    def write() -> pb.StreamRequest:
        request = pb.StreamRequest()
        request.inputs.add(name=name, dtype=pb.FLOAT32, shape=x.shape, data=x.tobytes())
        return request

    call = pipeline_pb2_grpc.PipelineStub(grpc.insecure_channel(address)).Stream
    return _over_a_stream(call, write, lambda m: _floats(shape, m.result.outputs[0].data))


def triton(address: str, name: str, x: np.ndarray, shape: tuple) -> Exchange:
    def write() -> service_pb2.ModelInferRequest:
        request = service_pb2.ModelInferRequest(model_name="model")
        request.inputs.add(name=name, datatype="FP32", shape=x.shape)
        request.raw_input_contents.append(x.tobytes())
        return request

    def read(response: service_pb2.ModelStreamInferResponse) -> np.ndarray:
        if response.error_message:
            raise SystemExit(response.error_message)
        return _floats(shape, response.infer_response.raw_output_contents[0])

    stub = service_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(address))
    return _over_a_stream(stub.ModelStreamInfer, write, read)


def mosec(address: str, name: str, x: np.ndarray, shape: tuple) -> Exchange:
    """A thread and a connection for each request in flight."""

    def exchange(arrivals: Iterator[float], in_flight: int, done: Done) -> None:
        turn = threading.Lock()

        def take() -> float | None:
            with turn:
                return next(arrivals, None)

        def post(_: int) -> None:
            with closing(http.client.HTTPConnection(address)) as connection:
                for due in iter(take, None):
                    connection.request("POST", "/inference", x.tobytes())
                    if (response := connection.getresponse()).status != 200:
                        raise SystemExit(f"mosec answered {response.read()}")
                    done(due, _floats(shape, response.read()))

        with ThreadPoolExecutor(in_flight) as threads:
            list(threads.map(post, range(in_flight)))

    return exchange


def _floats(shape: tuple, data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.float32).reshape(shape)


def _over_a_stream(call: Callable, write: Callable, read: Callable) -> Exchange:
    def exchange(arrivals: Iterator[float], in_flight: int, done: Done) -> None:
        due: deque[float] = deque()
        room: queue.SimpleQueue[None] = queue.SimpleQueue()

        def requests() -> Iterator[object]:
            for count, each in enumerate(arrivals, 1):
                due.append(each)
                yield write()
                if count >= in_flight:
                    room.get()

        for response in call(requests()):
            done(due.popleft(), read(response))
            room.put(None)

    return exchange
