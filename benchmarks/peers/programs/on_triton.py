"""A model of Triton's Python back end. Its stage is in a parameter."""

import json

import triton_python_backend_utils as triton
from stage import Stage


class TritonPythonModel:
    def initialize(self, arguments: dict) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        self._stage = Stage(json.loads(parameters["stage"]["string_value"]))

    def execute(self, requests: list) -> list:
        return list(map(self._answer, requests))

    def _answer(self, request: object) -> object:
        tensors = (triton.get_input_tensor_by_name(request, name) for name in self._stage.inputs)
        outputs = self._stage.run([tensor.as_numpy() for tensor in tensors])
        return triton.InferenceResponse(list(map(triton.Tensor, self._stage.outputs, outputs)))
