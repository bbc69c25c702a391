"""The JSON Schema of `pipeline.yaml`, for editors. It errs on the side of accepting."""

import re
from collections.abc import Callable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from stageline.pipeline import config, values

_DESCRIPTIONS = {
    "name": "Shown in metrics and errors. A pipeline's is also its KServe model name.",
    "model": "An ONNX file, hf://OWNER/REPOSITORY[@REVISION]/FILE, or at the top level a bundle.",
    "weights": "A safetensors file whose tensors replace the model's weights, by name.",
    "shapes": "Typical input shapes, to measure and warm up with. Others still run.",
    "sample": "One real request: an .npz file, or values by input.",
    "devices": "One stage on each, in this order. The cuts are measured.",
    "stages": "The stages in order, in place of `devices`.",
    "outputs": "The results by name, each as STAGE.OUTPUT. Default: the last stage's.",
    "ops": "Python files that define operators.",
    "workers": "How to reach the stages that have a `host`.",
    "cluster": "Run the stages as Ray actors.",
    "queue": "Bounds on what waits.",
    "batching": "Join requests along their first axis. Off unless given.",
    "load_timeout": "For loading, for the warm-up, and for a stage to come back.",
    "crash_dir": "Gets the inputs of requests that kill a worker twice.",
    "shutdown": "Draining, and what to do when idle.",
    "server": "Settings of `stageline serve`.",
    "device": "Where the stage runs. Of a list, the first that is present.",
    "until": "The tensors or nodes with which the stage ends. Left out: measured.",
    "capture": "Capture the stage once for each shape, and replay it.",
    "precision": "bf16 is for cpu, fp16 for GPUs and tf32 for cuda.",
    "strict": "Refuse a node that the GPU cannot run, instead of running it on the CPU.",
    "cores": "Core numbers, such as 2-3. A lone number is that core, and not a count.",
    "threads": "For each CPU worker. Default: its number of cores.",
    "replicas": "A number of workers on the stage's device, or a list with a device for each.",
    "memory": "What each replica may use. Measured cuts fit this first.",
    "timeout": "For one run. Past it, the worker counts as hung and is replaced.",
    "host": "HOST:PORT of the `stageline worker` that is to run the stage.",
    "resources": "What each of the stage's Ray actors needs, beside its CPUs or GPU.",
    "python": "FILE.py:FUNCTION, which takes arrays by keyword and returns a dict of them.",
    "inputs": "What feeds each input: STAGE.OUTPUT, or an input of the pipeline.",
    "depth": "Requests or batches that may wait before each stage.",
    "unread": "Results of `run` that nobody has fetched yet.",
    "max_size": "Rows in one batch.",
    "max_wait": "How long a request may wait for others to join it.",
    "tolerance": "Accept rows that change each other's results by this share of an output's size.",
    "drain_timeout": "How long accepted requests get to finish.",
    "idle_timeout": "Act after this long without a request. Off unless given.",
    "on_idle": "Exit, or free the workers until the next request.",
    "listen": "HOST:PORT or unix:PATH, for gRPC. Port 0 picks a free one.",
    "metrics": "HOST:PORT, for Prometheus.",
    "max_message": "The largest request.",
    "max_buffered": "What the server holds for its clients, of each kind.",
    "allow_stop": "Let clients call Stop. Default: only on loopback or a Unix socket.",
    "anonymous": "Let anyone call. Needed beyond loopback without `token_file` or `tls.client_ca`.",
    "token_file": "Holds the token that calls have to give.",
    "tls": "Speak only TLS.",
    "cert": "The server's certificate, as PEM.",
    "key": "Its private key, as PEM.",
    "client_ca": "Clients need a certificate that this authority has signed.",
    "ca": "Turns TLS on: the authority that signed the workers' certificates.",
    "ray": "`auto`, or HOST:PORT of the cluster's head.",
}


def _text(*examples: str, numbers: bool = False) -> JsonSchemaValue:
    kind = ["string", "number"] if numbers else "string"
    return {"type": kind, "examples": list(examples)} if examples else {"type": kind}


def _or_list(item: JsonSchemaValue) -> JsonSchemaValue:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _any_case(letter: re.Match[str]) -> str:
    return f"[{letter[0]}{letter[0].upper()}]"


_DEVICE = _text("cpu", "cuda:0", "opencl", "adreno") | {
    "pattern": re.sub("[a-z]", _any_case, "^(cpu|(cuda|opencl|adreno)(:[0-9]+)?)$")
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}
_PARSED: dict[Callable[..., Any], JsonSchemaValue] = {
    values.parse_device: _DEVICE,
    values.parse_duration: _text("500ms", "30s", "10m", numbers=True),
    values.parse_cores: _or_list(_text("0-3", numbers=True)),
    values.parse_replicas: {"type": ["integer", "array"], "minimum": 1, "items": _DEVICE},
    values.parse_ray_address: _text("auto"),
    config.parse_sample: {"type": ["string", "object"]},
}


class _Generator(GenerateJsonSchema):
    """An editor reads `191` as a number and `off` as text, where we take each as it is meant."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """pydantic leaves the bounds of a value that we parse under its own names for them."""
        return {_BOUNDS.get(key, key): v for key, v in super().generate_inner(schema).items()}

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return _text(numbers=True)

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        return {"enum": [True, False, "on", "off", "yes", "no"]}

    def function_plain_schema(self, schema: Any) -> JsonSchemaValue:
        return dict(_PARSED.get(schema["function"]["function"], _text()))

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        inner = self.generate_inner(schema["schema"])
        is_listed = schema["function"]["function"] is config.listed
        return _or_list(inner["items"]) if is_listed else inner

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema() -> JsonSchemaValue:
    whole = config.Config.model_json_schema(schema_generator=_Generator)
    for section in whole, *whole["$defs"].values():
        section["additionalProperties"] = False
        del section["title"]
        for key, value in section["properties"].items():
            value["description"] = _DESCRIPTIONS[key]
    return {"$schema": _Generator.schema_dialect, "title": "Stageline pipeline", **whole}
