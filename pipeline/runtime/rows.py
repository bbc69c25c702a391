"""Checks that rows are independent, without which batching would mix up requests.

The graph is read first, since a run misses coupling that its values do not set off. The run then
covers what the graph cannot show, such as Python stages.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from stageline.common.arrays import BYTES, STRING, Array, type_of
from stageline.common.errors import InputError, StageError
from stageline.pipeline.config.keys import BatchingConfig
from stageline.pipeline.core.difference import difference, is_comparable, tolerance_for
from stageline.pipeline.core.fingerprint import SourceFile
from stageline.pipeline.core.memo import remember
from stageline.pipeline.graph.coupling.finding import Finding, Rows
from stageline.pipeline.runtime.subject import Row, Subject, dependent, unchecked

_REPEATS, NOISE_MARGIN = 4, 5
_FAR, _PAST_THRESHOLDS = 1e2, 1e6  # how many times larger than the sample an outlier's floats are
_ODD_TEXTS = {-1: "", 1: "One. Two, three!\n\nFour", 50: "50"}  # by an outlier's step in integers
_MANY = 256
_REMEDY = "remove `batching`, or accept small effects with `batching.tolerance`"


def check_rows(subject: Subject, keys: BatchingConfig, tolerance: float) -> list[str]:
    """Raise ConfigError unless each row's result is the same whatever shares its batch.

    Returns the inputs of which nothing shows that they have rows, and not one setting for all.
    """
    plan, given, run, accepted = subject.plan, subject.rows, subject.run_rows, keys.tolerance
    sample, found = given[0], _read_graph(subject, keys.max_size)
    if found.rows == Rows.COUPLED and not accepted:
        raise dependent(f"{found.reason}, so a row changes with the other rows", _REMEDY)

    def valid(rows: Iterable[Row]) -> list[tuple[Row, Row]]:
        ran = []
        for row in rows:
            with suppress(InputError, StageError):  # the model has rules that we cannot know
                ran.append((row, run(row)))
        return ran

    def shows_rows(name: str) -> bool:
        """Whether changing it alone changes a result. Such a row is then checked in batches."""
        others = [*variants(sample), *_outliers(sample, _FAR)]
        for row, result in valid(sample | {name: each[name]} for each in others):
            if any(difference(result[n], typical[0][1][n]) > tolerance for n in result):
                typical.insert(1, (row, result))
                return True
        return False

    def check_beside(outliers: Sequence[Row]) -> None:
        """Outliers stand on both sides, only to disturb. Their own outputs are not compared."""
        rows = [*outliers[:1], *(row for row, _ in typical), *outliers[1:]]
        first = len(outliers[:1])
        if all(np.array_equal(row[name], rows[0][name]) for row in rows for name in sample):
            raise unchecked("that takes two rows that differ")
        try:
            together = [run(*rows) for _ in range(_REPEATS)]
        except (InputError, StageError) as error:
            raise dependent(f"rows that run alone fail together ({error})") from error
        for spec in plan.outputs:
            alone = [result[spec.name] for _, result in typical]
            _check_shapes(spec.name, alone, together[0][spec.name], len(rows))
            joined = [result[spec.name][first : first + len(alone)] for result in together]
            _compare(spec.name, np.concatenate(alone), joined, tolerance, found.rows)

    def check_between(row: Row) -> None:
        """An index past its own row must not reach another, so other neighbours change nothing."""
        (one, _), *_, (other, _) = typical
        with suppress(InputError, StageError):
            first = run(one, one, row, one, one)
            again = [run(other, other, row, other, other) for _ in range(_REPEATS)]
            for name in (spec.name for spec in plan.outputs):
                if is_comparable(own := first[name][2:3]):
                    _compare(name, own, [r[name][2:3] for r in again], tolerance, Rows.INDEPENDENT)

    try:
        typical = [(row, run(row)) for row in given]
    except (InputError, StageError) as error:
        raise unchecked(f"a row of the sample fails ({error})") from error
    typical += valid(variants(given[0]))
    in_doubt = found.rows == Rows.IN_DOUBT
    is_ambiguous = in_doubt and len(given) == 1 and len(sample) > 1
    unproved = [name for name in sample if not shows_rows(name)] if is_ambiguous else []
    if accepted:  # for typical rows, since an outlier makes any effect as large as one likes
        check_beside([])
        return unproved
    for times in (_FAR, _PAST_THRESHOLDS) if in_doubt else (_FAR,):
        outliers = valid(_outliers(given[0], times))
        check_beside([row for row, _ in outliers])
        for _, result in outliers:  # one that makes rows and one that drops some could cancel out
            _check_count(result, 1)
    if all(stage.part.function for stage in plan.stages):  # a top-k shows only among many
        with suppress(InputError, StageError):
            _check_count(run(*[sample] * (many := min(4 * keys.max_size, _MANY))), many)
    if in_doubt and len(typical) > 1:
        if empty := [name for name, array in sample.items() if not array.size]:
            raise unchecked(f"input {empty[0]!r} of the sample is empty")
        for row in _odd_indices(given[0]):
            check_between(row)
    return unproved


def _read_graph(subject: Subject, max_rows: int) -> Finding:
    plan, sample, axes = subject.plan, subject.sample, (subject.inputs, subject.outputs)

    def judge() -> tuple[int, str]:
        from stageline.pipeline.planner.coupling import judge_plan  # it brings ONNX in

        found = judge_plan(plan, sample, max_rows, *axes)
        return found.rows.value, found.reason

    if any(stage.part.function for stage in plan.stages):  # their code may change unseen
        rows, reason = judge()
    else:
        stages = [(s.reads, s.writes, replace(s.part, path="", cache="")) for s in plan.stages]
        key = "rows", replace(plan, stages=()), stages, sample, max_rows, axes
        files = [SourceFile(file) for stage in plan.stages for file in stage.part.files]
        rows, reason = remember(key, judge, files)
    return Finding(Rows(rows), reason)


def variants(row: Row) -> list[Row]:
    """Rows that differ from this one, and are likely to be valid where it is."""
    random = np.random.default_rng(0)

    def vary(array: Array, step: int) -> Array:
        if type_of(array) == BYTES:  # these have a format, which any change would break
            return array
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

    def positive(array: Array) -> Array:
        """Between 0 and 1, where logarithms and roots have values."""
        is_float = array.dtype.kind == "f"
        return random.uniform(0.1, 0.9, array.shape).astype(array.dtype) if is_float else array

    varied = [{name: vary(array, step) for name, array in row.items()} for step in (-1, 1, -2)]
    if any(array.dtype.kind == "f" for array in row.values()):
        varied += [{name: positive(array) for name, array in row.items()} for _ in range(2)]
    return varied


def _outliers(row: Row, times: float) -> list[Row]:
    """Rows so far from this one that even a coarse output, such as a class, would feel them."""
    random = np.random.default_rng(1)

    def stray(array: Array, step: int) -> Array:
        if array.dtype.kind == "f":
            largest = float(np.abs(array[np.isfinite(array)]).max(initial=0)) or 1
            scale = min(times * largest, float(np.finfo(array.dtype).max) / 10)
            return np.asarray(random.standard_normal(array.shape) * scale, array.dtype)
        if array.dtype.kind in "iu":
            return np.asarray(array.astype(np.int64) + step, array.dtype)
        return np.full_like(array, _ODD_TEXTS[step]) if type_of(array) == STRING else array

    return [{name: stray(array, step) for name, array in row.items()} for step in _ODD_TEXTS]


def _odd_indices(row: Row) -> list[Row]:
    """Each integer input in turn, with values that a row may have no element for."""
    lengths = {size for array in row.values() for size in array.shape[1:]}
    return [
        row | {name: np.full(array.shape, value).astype(array.dtype)}
        for name, array in row.items()
        if array.dtype.kind in "biu"
        for value in {-1, 0, *lengths}
    ]


def _check_count(result: Row, rows: int) -> None:
    for name, array in result.items():
        if array.shape[:1] != (rows,):
            raise dependent(f"output {name!r} is {list(array.shape)} for {rows} row(s)")


def _check_shapes(name: str, alone: Sequence[Array], batch: Array, rows: int) -> None:
    for single in alone:
        if single.shape != (1, *batch.shape[1:]) or batch.shape[:1] != (rows,):
            raise dependent(
                f"output {name!r} is {list(single.shape)} for one row, and "
                f"{list(batch.shape)} for {rows}"
            )


def _compare(name: str, alone: Array, runs: Sequence[Array], tolerance: float, graph: Rows) -> None:
    """`runs` hold the same rows as `alone`, from runs of one batch."""
    joined, *again = runs
    noise = max(difference(each, joined) for each in again)  # of a model that is random
    error, allowed = difference(joined, alone), tolerance_for(joined, tolerance)
    if error > allowed + NOISE_MARGIN * noise:
        changes = f"a row of output {name!r} changes with the other rows in its batch"
        if math.isinf(error):
            raise dependent(changes)
        raise dependent(f"{changes}, by {error:.2g} where {allowed:g} is allowed", _REMEDY)
    if graph == Rows.INDEPENDENT and (is_comparable(alone) or not alone.size):
        return
    # Now only the run speaks for the rows, so NaN must not hide any part of them.
    if not is_comparable(alone) or (alone.dtype.kind == "f" and np.isnan(alone).all(axis=0).any()):
        raise unchecked(f"output {name!r} lacks finite values to compare")
    if math.isinf(noise):
        raise dependent(f"output {name!r} is too random to tell")
