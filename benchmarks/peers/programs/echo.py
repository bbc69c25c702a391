"""A gRPC stream that gives each message back unparsed, in a process tuned as our server is."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from stageline.pipeline.worker.linux import wait_your_turn
from stageline.server.tuning import tune_process

if __name__ == "__main__":
    wait_your_turn()
    server = grpc.server(ThreadPoolExecutor(4))
    handler = grpc.stream_stream_rpc_method_handler(lambda messages, _: messages)
    server.add_registered_method_handlers("Echo", {"Echo": handler})
    server.add_insecure_port(sys.argv[1])
    server.start()
    tune_process()
    server.wait_for_termination()
