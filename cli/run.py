"""`stageline run`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

from stageline.cli.outfile import check_outputs
from stageline.cli.target import Endpoint, Kind, kind_of, opened
from stageline.cli.terminal import counter, duration, err, out, print_json
from stageline.common.arrays import Inputs
from stageline.common.calls import Calls
from stageline.common.errors import ConfigError, InputError, StagelineError
from stageline.common.result import Result
from stageline.common.stream import Answer
from stageline.pipeline.core.arrayfile import read_arrays, write_arrays


def main(target: Endpoint, inputs: Sequence[Path], folder: Path, as_json: bool) -> int:
    """Returns the exit status. A file that fails does not keep the others from running."""
    outputs = _prepare_outputs(target, inputs, folder)
    written: list[str] = []
    failed: dict[Path, StagelineError] = {}
    with opened(target, _check) as (pipeline, _), counter() as progress:
        started = time.monotonic()
        for path, answer in progress.track(_answers(pipeline, inputs), total=len(inputs)):
            if isinstance(answer, Result):
                _save(outputs[path], answer)
                written.append(str(outputs[path]))
            else:
                failed[path] = answer
                named = str(answer) if str(path) in str(answer) else f"{path}: {answer}"
                err.print(f"error: {named}", style="red")
        seconds = time.monotonic() - started

    if as_json:
        errors = [{"input": str(path), "error": str(error)} for path, error in failed.items()]
        print_json({"written": written, "failed": errors, "seconds": seconds})
    else:
        summary = (
            f"Wrote {len(written)} of {len(inputs)} results to {folder} in {duration(seconds)}"
        )
        out.print(summary, soft_wrap=True)
    return max((2 if isinstance(error, InputError) else 1 for error in failed.values()), default=0)


def _check(kind: Kind) -> None:
    if kind == "generate":
        raise ConfigError("a language model takes prompts, not arrays; use `stageline chat`")


def _prepare_outputs(target: Endpoint, inputs: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Where each result goes. Refuses, before anything starts, a call that would lose a file."""
    for path in inputs:
        if not path.is_file():
            raise InputError(f"{path} is not a file; give .npy or .npz files")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from error
    outputs = {path: folder / f"{path.stem}.npz" for path in inputs}
    check_outputs([(str(path), outputs[path]) for path in inputs], chain(inputs, target.files()))
    return outputs


def _answers(pipeline: Calls, paths: Sequence[Path]) -> Iterator[tuple[Path, Answer]]:
    """With `state`, the files are the requests of one sequence."""
    inputs = pipeline.describe()["inputs"]
    names = [spec["name"] for spec in [s for s in inputs if not s.get("optional")] or inputs]
    sent: list[Path] = []
    unreadable: list[tuple[Path, Answer]] = []

    def requests() -> Iterator[Inputs]:
        for path in paths:
            try:
                arrays = read_arrays(path, names)
            except InputError as error:
                unreadable.append((path, error))
            else:
                sent.append(path)
                yield arrays

    with pipeline.sequence() if kind_of(pipeline) else nullcontext(pipeline) as caller:
        for i, answer in enumerate(caller.stream(requests(), return_errors=True)):
            yield sent[i], answer
    yield from unreadable


def _save(path: Path, result: Result) -> None:
    try:
        write_arrays(path, dict(zip(result.keys(), result, strict=True)))
    except OSError as error:
        raise StagelineError(f"cannot write {path}: {error.strerror}") from error
