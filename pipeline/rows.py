"""Checks that a pipeline's rows are independent, without which batching would mix up requests."""

from collections.abc import Mapping, Sequence

import numpy as np

from stageline.pipeline.calls import infer
from stageline.pipeline.difference import difference, tolerance_for
from stageline.pipeline.plan import TensorSpec
from stageline.pipeline.runtime.engine import Engine
from stageline.proto.arrays import STRING, Array
from stageline.proto.errors import ConfigError, StageError
from stageline.proto.result import Result
from stageline.proto.waiting import Wait

Row = dict[str, Array]


def check_rows(engine: Engine, sample: Mapping[str, Array], timeout: float) -> None:
    """Run different rows together and each alone, and raise ConfigError if that matters."""

    def run(*rows: Row) -> Result:
        joined = {name: np.concatenate([row[name] for row in rows]) for name in sample}
        return infer(engine, joined, Wait(timeout))

    try:
        rows = _sample_rows(engine.plan.inputs, sample)
        alone = [run(row) for row in rows]
        for variant in _variants(rows[0]):
            try:
                alone.append(run(variant))
            except StageError:
                continue  # the model has rules for its inputs that we cannot know
            rows.append(variant)
        if all(np.array_equal(row[name], rows[0][name]) for row in rows for name in sample):
            raise ValueError("that cannot be checked on one row; give a `sample` with two")
        _compare(alone, again=run(rows[0]), together=run(*rows))
    except (StageError, TimeoutError, ValueError) as error:
        raise ConfigError(
            f"`batching` needs rows that are independent, but {error}; remove `batching`"
        ) from error


def _sample_rows(specs: Sequence[TensorSpec], sample: Mapping[str, Array]) -> list[Row]:
    for spec in specs:
        if not sample[spec.name].ndim or (spec.shape and isinstance(spec.shape[0], int)):
            raise ValueError(f"input {spec.name!r} is {spec}, with no first axis that can vary")
    counts = {len(array) for array in sample.values()}
    if len(counts) != 1 or 0 in counts:
        raise ValueError("the sample's inputs do not all have one number of rows")
    return [{n: a[i : i + 1] for n, a in sample.items()} for i in range(min(*counts, 3))]


def _variants(row: Row) -> list[Row]:
    """Rows that differ from this one, and are likely to be valid where it is."""
    random = np.random.default_rng(0)

    def vary(array: Array, step: int) -> Array:
        if array.dtype == STRING:
            return np.asarray(array + " and so on" * abs(step), STRING)
        if array.dtype.kind == "f":
            scaled = array * random.uniform(0.2, 1, array.shape) * (1 + abs(step))
            return np.asarray(scaled + random.uniform(0, 0.1, array.shape), array.dtype)
        # Fewer ones in a mask, or a neighbouring id. The first element stays unless it is alone.
        changed = (random.random(array.shape) < 0.5) | (array.size == 1)
        changed.flat[:1] = array.size == 1
        moved = np.maximum(array.astype(np.int64) + step, 0).astype(array.dtype)
        return np.where(changed, moved, array)

    return [{name: vary(array, step) for name, array in row.items()} for step in (-1, 1, -2)]


def _compare(alone: Sequence[Result], again: Result, together: Result) -> None:
    for position, name in enumerate(together.keys()):
        joined, singles = together[position], [result[position] for result in alone]
        for single in singles:
            if single.shape != (1, *joined.shape[1:]) or joined.shape[:1] != (len(alone),):
                raise ValueError(
                    f"output {name!r} is {list(single.shape)} for one row, and "
                    f"{list(joined.shape)} for {len(alone)}"
                )
        if difference(again[position], singles[0]) > tolerance_for(joined):
            continue  # it is random, so only its shape can be compared
        if (error := difference(joined, np.concatenate(singles))) > tolerance_for(joined):
            raise ValueError(
                f"a row of output {name!r} changes with the other rows in its batch, "
                f"by {error:.2g} of the largest value"
            )
