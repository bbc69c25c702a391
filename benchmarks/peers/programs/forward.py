"""Passes a gRPC stream's messages on unparsed, in a process tuned as our server is: HERE NEXT."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from stageline.pipeline.worker.linux import wait_your_turn
from stageline.server.tuning import tune_process

if __name__ == "__main__":
    wait_your_turn()
    server = grpc.server(ThreadPoolExecutor(4))
    forward = grpc.insecure_channel(sys.argv[2]).stream_unary("/Ring/Pass")
    handler = grpc.stream_unary_rpc_method_handler(lambda messages, _: forward(messages))
    server.add_registered_method_handlers("Ring", {"Pass": handler})
    server.add_insecure_port(sys.argv[1])
    server.start()
    tune_process()
    server.wait_for_termination()
