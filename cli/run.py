"""`stageline run`."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from stageline.cli.target import Target, opened
from stageline.cli.terminal import counter, duration, err, out, print_json
from stageline.pipeline.arrayfile import read_arrays, write_arrays
from stageline.proto.arrays import Inputs
from stageline.proto.calls import Calls
from stageline.proto.errors import InputError, StagelineError
from stageline.proto.result import Result
from stageline.proto.stream import Answer


def main(target: Target, inputs: Sequence[Path], folder: Path, as_json: bool) -> int:
    """Returns the exit status. A file that fails does not keep the others from running."""
    outputs = _prepare_outputs(inputs, folder)
    written: list[str] = []
    failed: dict[Path, StagelineError] = {}
    with opened(target) as (pipeline, _), counter() as progress:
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


def _prepare_outputs(inputs: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Where each result goes. Refuses, before anything starts, a call that would lose a file."""
    originals = {path.resolve() for path in inputs}
    sources: dict[Path, Path] = {}
    for path in inputs:
        output = folder / f"{path.stem}.npz"
        if not path.is_file():
            raise InputError(f"{path} is not a file; give .npy or .npz files")
        if output in sources:
            raise InputError(f"{sources[output]} and {path} would both give {output}; rename one")
        if output.resolve() in originals:
            raise InputError(f"the result for {path} would overwrite {output}; give another -o")
        sources[output] = path
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from error
    return {path: output for output, path in sources.items()}


def _answers(pipeline: Calls, paths: Sequence[Path]) -> Iterator[tuple[Path, Answer]]:
    names = [spec["name"] for spec in pipeline.describe()["inputs"]]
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

    for i, answer in enumerate(pipeline.stream(requests(), return_errors=True)):
        yield sent[i], answer
    yield from unreadable


def _save(path: Path, result: Result) -> None:
    try:
        write_arrays(path, dict(zip(result.keys(), result, strict=True)))
    except OSError as error:
        raise StagelineError(f"cannot write {path}: {error.strerror}") from error
