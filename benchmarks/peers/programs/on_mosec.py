"""A mosec server with raw bytes on the wire and between stages. Its stages are in $STAGES."""

import json
import math
import os

import mosec
import numpy as np
from stage import Stage

SPECS, BATCH = json.loads(os.environ["STAGES"]), int(os.environ["BATCH"])


class Worker(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self._own = Stage(SPECS[int(os.environ["STAGE"])])

    def deserialize(self, data: bytes) -> list[np.ndarray]:
        arrays, at = [], 0
        for shape in self._own.inputs.values():
            arrays.append(np.ndarray(shape, np.float32, data, at))
            at += 4 * math.prod(shape)
        return arrays

    def serialize(self, arrays: list[np.ndarray]) -> bytes:
        return b"".join(arrays)

    deserialize_ipc, serialize_ipc = deserialize, serialize

    def forward(self, data: list) -> list:
        return list(map(self._own.run, data)) if BATCH > 1 else self._own.run(data)


if __name__ == "__main__":
    server = mosec.Server()
    for i in range(len(SPECS)):
        server.append_worker(Worker, max_batch_size=BATCH, max_wait_time=1, env=[{"STAGE": str(i)}])
    server.run()
