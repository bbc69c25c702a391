"""The command line. Each command imports its work only when it runs, so that help is quick."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from stageline.proto.errors import ConfigError, InputError, StagelineError

app = typer.Typer(
    help="Run one ONNX model as a pipeline of stages across CPUs and GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Target = Annotated[
    str, typer.Argument(metavar="CONFIG|grpc://ADDRESS", help="A pipeline to start, or a server.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


@app.command()
def serve(
    config: Annotated[Path, typer.Argument(help="The pipeline's YAML file.")],
    listen: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="HOST:PORT or unix:PATH, for gRPC.")
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="HOST:PORT, for Prometheus.")
    ] = None,
) -> None:
    """Serve a pipeline over gRPC. Port 0 picks a free port."""
    from stageline.cli import serve

    serve.main(config, listen, metrics)


@app.command()
def run(
    target: Target,
    inputs: Annotated[list[Path], typer.Argument(help="One .npy or .npz file for each request.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Gets an .npz for each input.")
    ],
    json: Json = False,
) -> None:
    """Stream files through a pipeline."""
    from stageline.cli import run

    raise typer.Exit(run.main(target, inputs, output, json))


@app.command()
def devices(json: Json = False) -> None:
    """List the devices here, what each can replay, and why any is missing."""
    from stageline.cli import devices

    devices.main(json)


@app.command()
def bench(
    target: Target,
    seconds: Annotated[
        float, typer.Option(min=0.01, help="How long to measure throughput, and then latency.")
    ] = 3.0,
    sample: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The request to send, as .npy or .npz.")
    ] = None,
    json: Json = False,
) -> None:
    """Measure throughput, latency and each stage's share of the time."""
    from stageline.cli import bench

    bench.main(target, seconds, sample, json)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its failures reach us as errors anyway
    try:
        app()
    except StagelineError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError | InputError) else 1)
