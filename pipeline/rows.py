"""Checks that a pipeline's rows are independent, without which batching would mix up requests."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from stageline.pipeline.calls import infer
from stageline.pipeline.config import Config
from stageline.pipeline.difference import TOLERANCE, difference, tolerance_for, widened
from stageline.pipeline.plan import TensorSpec
from stageline.pipeline.runtime.engine import Engine
from stageline.proto.arrays import STRING, Array
from stageline.proto.errors import ConfigError, StageError
from stageline.proto.result import Result
from stageline.proto.waiting import Wait

Row = dict[str, Array]

_REPEATS, _NOISE_MARGIN = 4, 5


def check_rows(engine: Engine, sample: Mapping[str, Array], config: Config) -> None:
    """Run different rows together and each alone, and raise ConfigError if that matters."""

    def run(*rows: Row) -> Result:
        joined = {name: np.concatenate([row[name] for row in rows]) for name in sample}
        return infer(engine, joined, Wait(config.load_timeout))

    def valid(rows: Iterable[Row]) -> list[tuple[Row, Result]]:
        ran = []
        for row in rows:
            with suppress(StageError):  # the model has rules for its inputs that we cannot know
                ran.append((row, run(row)))
        return ran

    try:
        given = _sample_rows(engine.plan.inputs, sample)
        typical = [(row, run(row)) for row in given] + valid(_variants(given[0]))
        outliers = [row for row, _ in valid(_outliers(given[0]))]
        # Outliers stand on both sides, only to disturb. Their own outputs are not compared.
        rows = [*outliers[:1], *(row for row, _ in typical), *outliers[1:]]
        if all(np.array_equal(row[name], rows[0][name]) for row in rows for name in sample):
            raise ValueError("that cannot be checked on one row; give a `sample` with two")
        together = [run(*rows) for _ in range(_REPEATS)]
        alone = [result for _, result in typical]
        tolerance = widened(TOLERANCE, engine.plan.placements)
        _compare(alone, together, len(rows), len(outliers[:1]), tolerance)
    except (StageError, TimeoutError, ValueError) as error:
        raise ConfigError(
            f"`batching` needs rows that are independent, but {error}; remove `batching`"
        ) from error


def _sample_rows(specs: Sequence[TensorSpec], sample: Mapping[str, Array]) -> list[Row]:
    for spec in specs:
        if not spec.has_rows(sample[spec.name]):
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


def _outliers(row: Row) -> list[Row]:
    """Rows so far from this one that even a coarse output, such as a class, would feel them."""
    random = np.random.default_rng(1)

    def stray(array: Array, step: int) -> Array:
        if array.dtype.kind == "f":
            scale = min(100 * (np.abs(array).max(initial=0) or 1), np.finfo(array.dtype).max / 10)
            return np.asarray(random.standard_normal(array.shape) * scale, array.dtype)
        if array.dtype.kind in "iu":
            return np.asarray(array.astype(np.int64) + step, array.dtype)
        return array

    return [{name: stray(array, step) for name, array in row.items()} for step in (-1, 1, 50)]


def _compare(
    alone: Sequence[Result], together: Sequence[Result], rows: int, first: int, tolerance: float
) -> None:
    """`together` are runs of one batch of `rows`, in which those run `alone` start at `first`."""
    for name in alone[0].keys():  # noqa: SIM118 (a Result iterates over its arrays)
        singles, shape = [result[name] for result in alone], together[0][name].shape
        for single in singles:
            if single.shape != (1, *shape[1:]) or shape[:1] != (rows,):
                raise ValueError(
                    f"output {name!r} is {list(single.shape)} for one row, and "
                    f"{list(shape)} for {rows}"
                )
        joined, *again = (result[name][first : first + len(alone)] for result in together)
        noise = max(difference(each, joined) for each in again)  # of a model that is random
        error = difference(joined, np.concatenate(singles))
        if error > tolerance_for(joined, tolerance) + _NOISE_MARGIN * noise:
            raise ValueError(f"a row of output {name!r} changes with the other rows in its batch")
