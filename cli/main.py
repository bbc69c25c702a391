"""The command line. Each command imports its work only when it runs, so that help is quick."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from stageline.common.errors import ConfigError, InputError, StagelineError, Unavailable


def _examples(*calls: str) -> str:
    return "\b\nExamples:" + "".join(f"\n  stageline {call}" for call in calls)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"stageline {version('stageline')}")
        raise typer.Exit


@contextmanager
def _as_service() -> Iterator[None]:
    """Status 2 tells systemd not to try again, so a failure that may pass has to exit with 1."""
    try:
        yield
    except ConfigError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, Unavailable):
            cause = cause.__cause__
        if cause:
            raise StagelineError(error) from error
        raise


app = typer.Typer(
    help="Run one ONNX model as a pipeline of stages across CPUs and GPUs.",
    no_args_is_help=True,
    rich_markup_mode=None,  # which would take longer to import than all the rest
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_examples("serve pipeline.yaml", "plan model.onnx --devices cuda,cpu"),
    pretty_exceptions_enable=False,
)

Where = Annotated[
    str, typer.Argument(metavar="CONFIG|grpc://ADDRESS", help="A pipeline to start, or a server.")
]
Config = Annotated[Path, typer.Argument(help="The pipeline's YAML file, or a bundle.")]
Sample = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The request to send, as .npy or .npz.")
]
Sequences = Annotated[
    int | None,
    typer.Option(min=1, max=512, help="With `generate` or `state`: how many run at once."),
]
PromptTokens = Annotated[
    int | None, typer.Option(min=1, help="With `generate`: in each prompt. Default: 32.")
]
AnswerTokens = Annotated[
    int | None, typer.Option(min=1, help="With `generate`: in each answer. Default: 128.")
]
TokenFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Holds the server's token.")]
Ca = Annotated[
    Path | None, typer.Option(metavar="FILE", help="For TLS: who signed the server's certificate.")
]
Cert = Annotated[Path | None, typer.Option(metavar="FILE", help="For TLS: our own certificate.")]
Key = Annotated[Path | None, typer.Option(metavar="FILE", help="For TLS: its private key.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Gets a report, as one web page.")]
LogJson = Annotated[bool, typer.Option("--log-json", help="Log one JSON object a line.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command(
    epilog=_examples(
        "serve pipeline.yaml",
        "serve chat.yaml embed.yaml --http 127.0.0.1:8000",
        "serve model.stageline --listen 0.0.0.0:50051 --token-file token.txt",
    )
)
def serve(
    configs: Annotated[
        list[Path], typer.Argument(metavar="CONFIG...", help="Each pipeline's YAML file or bundle.")
    ],
    listen: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="HOST:PORT or unix:PATH, for gRPC.")
    ] = None,
    http: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="HOST:PORT, for JSON and OpenAI's API.")
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="HOST:PORT, for Prometheus.")
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds the token that clients have to give.")
    ] = None,
    log_json: LogJson = False,
) -> None:
    """Serve pipelines over gRPC, and with --http over that too. Port 0 picks a free port."""
    from stageline.cli import serve
    from stageline.cli.logs import log_to_stderr

    log_to_stderr(log_json)
    with _as_service():
        serve.main(configs, token_file, listen=listen, http=http, metrics=metrics)


@app.command(epilog=_examples("reload grpc://127.0.0.1:50051"))
def reload(
    server: Annotated[str, typer.Argument(metavar="grpc://ADDRESS", help="The server.")],
    name: Annotated[str | None, typer.Argument(help="Which pipeline, if it has several.")] = None,
    token_file: TokenFile = None,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
) -> None:
    """Have a server read a pipeline's files again, and switch over with no downtime."""
    from stageline.cli import reload
    from stageline.cli.target import Endpoint

    reload.main(Endpoint(server, token_file, ca, cert, key), name)


@app.command(
    epilog=_examples(
        "run pipeline.yaml a.npy b.npy -o results", "run grpc://127.0.0.1:50051 a.npz -o results"
    )
)
def run(
    target: Where,
    inputs: Annotated[list[Path], typer.Argument(help="One .npy or .npz file for each request.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Gets an .npz for each input.")
    ],
    token_file: TokenFile = None,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Stream files through a pipeline. With `state`, they are one sequence."""
    from stageline.cli import run
    from stageline.cli.target import Endpoint

    raise typer.Exit(run.main(Endpoint(target, token_file, ca, cert, key), inputs, output, json))


@app.command(
    epilog=_examples("chat pipeline.yaml", 'chat grpc://127.0.0.1:50051 --prompt "Name a colour."')
)
def chat(
    target: Where,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Print the answer to this, and exit.")
    ] = None,
    token_file: TokenFile = None,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
) -> None:
    """Talk to a language model. Piped input is one prompt."""
    from stageline.cli import chat
    from stageline.cli.target import Endpoint

    chat.main(Endpoint(target, token_file, ca, cert, key), prompt)


@app.command(epilog=_examples("devices --json"))
def devices(json: Json = False) -> None:
    """List the devices here, what each can replay, and why any is missing."""
    from stageline.cli import devices

    devices.main(json)


@app.command(epilog=_examples("bench pipeline.yaml", "bench grpc://127.0.0.1:50051 --sample a.npz"))
def bench(
    target: Where,
    seconds: Annotated[
        float, typer.Option(min=0.01, help="How long to measure throughput, and then latency.")
    ] = 3.0,
    sample: Sample = None,
    sequences: Sequences = None,
    prompt_tokens: PromptTokens = None,
    answer_tokens: AnswerTokens = None,
    token_file: TokenFile = None,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Measure throughput, latency and each stage's share of the time."""
    from stageline.cli import bench
    from stageline.cli.load import LoadFlags
    from stageline.cli.target import Endpoint

    flags = LoadFlags(sample, sequences, prompt_tokens, answer_tokens)
    bench.main(Endpoint(target, token_file, ca, cert, key), seconds, flags, json)


class Goal(StrEnum):
    """The choices of --goal."""

    throughput = "throughput"
    latency = "latency"


class Lower(StrEnum):
    """The choices of --allow."""

    bf16 = "bf16"
    fp16 = "fp16"
    tf32 = "tf32"


@app.command(
    epilog=_examples(
        "plan model.onnx --devices cuda,cpu,cpu --shape data=1x3x224x224",
        "plan pipeline.yaml --goal latency -o fast.yaml",
    )
)
def plan(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|CONFIG",
            help="An ONNX file, hf://OWNER/REPOSITORY/FILE, or a YAML file whose keys are to stay.",
        ),
    ],
    devices: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="One for each worker allowed: cuda,cpu,cpu@HOST:PORT. Default: this machine's.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Gets the best layout. Default: pipeline.yaml, or for NAME.yaml, "
            "NAME.planned.yaml beside it.",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZES", help="An input's typical shape: data=1x3x224x224."),
    ] = None,
    sample: Sample = None,
    goal: Annotated[Goal, typer.Option(help="What the layout is to be best at.")] = Goal.throughput,
    allow: Annotated[
        list[Lower] | None, typer.Option(help="A lower precision to use wherever it is faster.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZES", help="Each worker's limit: 8GiB, or 20GiB,4GiB.")
    ] = None,
    max_context: Annotated[
        int | None, typer.Option(help="For a language model: tokens in a prompt and its answer.")
    ] = None,
    max_sequences: Annotated[
        int | None, typer.Option(help="For a language model: answers at one time.")
    ] = None,
    token_file: TokenFile = None,
    ca: Ca = None,
    html: Html = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Replace a file that plan did not write, or that was edited since."
        ),
    ] = False,
    json: Json = False,
) -> None:
    """Measure a model or a pipeline, run the best layouts, and write the winner."""
    from stageline.cli import plan

    lower: list[Literal["bf16", "fp16", "tf32"]] = [each.value for each in allow or ()]
    limits = {"max_context": max_context, "max_sequences": max_sequences}
    flags = plan.parse_flags(shape or [], sample, limits, token_file, ca)
    plan.main(source, devices, memory, flags, goal.value, lower, output, html, json, force)


@app.command(epilog=_examples("verify pipeline.yaml --sample a.npz"))
def verify(
    config: Config,
    sample: Sample = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="As a share of each tensor's largest value. Default: 1e-4, and more for a "
            "language model.",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Compare a pipeline with its unsplit model, and name the first tensor that differs."""
    from stageline.cli import verify

    raise typer.Exit(verify.main(config, sample, tolerance, json))


@app.command(epilog=_examples("profile pipeline.yaml --html report.html --trace trace.json"))
def profile(
    config: Config,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to run it full.")] = 3.0,
    sample: Sample = None,
    sequences: Sequences = None,
    prompt_tokens: PromptTokens = None,
    answer_tokens: AnswerTokens = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Gets a timeline that Perfetto opens.")
    ] = None,
    html: Html = None,
    json: Json = False,
) -> None:
    """Show the time by stage and by node, and name the bottleneck."""
    from stageline.cli import profile
    from stageline.cli.load import LoadFlags

    flags = LoadFlags(sample, sequences, prompt_tokens, answer_tokens)
    profile.main(config, seconds, flags, trace, html, json)


@app.command(epilog=_examples("build pipeline.yaml -o model.stageline"))
def build(
    config: Config,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="NAME.stageline", help="Gets the bundle.")
    ],
    weights: Annotated[
        bool, typer.Option(help="Without them, they go to NAME.safetensors beside it.")
    ] = True,
    json: Json = False,
) -> None:
    """Write one file that starts anywhere, with no cutting, measuring or downloading."""
    from stageline.cli import build

    build.main(config, output, weights, json)


@app.command(epilog=_examples("worker --listen 0.0.0.0:7070 --token-file worker.txt"))
def worker(
    token_file: Annotated[
        Path, typer.Option(metavar="FILE", help="Holds the token that pipelines have to give.")
    ],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:7070",
    cert: Cert = None,
    key: Key = None,
    cache_size: Annotated[
        str, typer.Option(metavar="SIZE", help="How much is kept of the stages that are uploaded.")
    ] = "20GiB",
    allow_python: Annotated[
        bool, typer.Option("--allow-python", help="Take uploaded code, and providers' options.")
    ] = False,
    log_json: LogJson = False,
) -> None:
    """Run the stages of pipelines elsewhere on this machine's devices."""
    from stageline.cli import worker
    from stageline.cli.logs import log_to_stderr

    log_to_stderr(log_json)
    with _as_service():
        worker.main(listen, token_file, cert, key, cache_size, allow_python)


@app.command(epilog=_examples("schema > pipeline.schema.json"))
def schema() -> None:
    """Print the JSON Schema of the YAML file, for editors."""
    from stageline.cli.terminal import print_json
    from stageline.pipeline.config.schema import schema

    print_json(schema())


def main() -> None:
    for ending in signal.Signals:
        if ending.name in ("SIGTERM", "SIGHUP") and signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))  # unwind, and clean up
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its failures reach us as errors anyway
    atexit.register(gc.freeze)  # or collecting the libraries' objects would delay the exit
    try:
        app(prog_name="stageline")
    except StagelineError as error:
        from stageline.cli.logs import report

        report(error)
        sys.exit(2 if isinstance(error, ConfigError | InputError) else 1)
