"""The precision and the batch sizes at which one device is measured."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from stageline.common.errors import ConfigError
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.partition.costs import Speed
from stageline.pipeline.partition.prediction import Setting

BATCHES = (4, 16, 64)

Measure = Callable[[Precision, int, int], Speed]  # one device, by threads and batch size

_LONGEST_BATCH = 0.5  # seconds; a larger batch would cost more latency than it could be worth
_WORTH_A_LARGER_BATCH = 1.2  # the gain in speed that has to make up for its latency
_WORTH_A_LOWER_PRECISION = 1.1

log = logging.getLogger(__name__)


def best_precision(measure: Measure, lower: Sequence[Precision]) -> Precision:
    seconds: dict[Precision, float] = {"fp32": _total(measure("fp32", 1, 1)) if lower else 0}
    for precision in lower:
        try:
            speed = measure(precision, 1, 1)
        except ConfigError as error:  # the processor lacks it, for one
            log.warning("planning without it: %s", error.__cause__ or error)
            continue
        if all(map(math.isfinite, speed.seconds)):
            seconds.setdefault(precision, _total(speed) * _WORTH_A_LOWER_PRECISION)
    return min(seconds, key=seconds.__getitem__)


def paying_speeds(
    measure: Measure, precision: Precision, thread_counts: Sequence[int], batches: Sequence[int]
) -> dict[Setting, Speed]:
    """Batches grow for as long as that pays."""
    speeds = {}
    for threads in thread_counts:
        speed = speeds[Setting(threads, 1)] = measure(precision, threads, 1)
        each = _total(speed)
        for batch in batches:
            if each * batch > _LONGEST_BATCH:
                break
            try:
                speed = measure(precision, threads, batch)
            except ConfigError:  # its first axis is not a batch, or the device is out of memory
                break
            if _total(speed) / batch * _WORTH_A_LARGER_BATCH > each:
                break
            speeds[Setting(threads, batch)], each = speed, _total(speed) / batch
    return speeds


def speed_at(
    measure: Measure, precision: Precision, threads: int, batch: int, requests: int
) -> Speed:
    """For so many `requests` in batches of that size, or in the largest that is quick to time."""
    speed, timed = measure(precision, threads, 1), 1
    if (batch := min(batch, int(_LONGEST_BATCH / max(_total(speed), 1e-9)))) > 1:
        with suppress(ConfigError):  # not every first axis that varies has to be rows
            speed, timed = measure(precision, threads, batch), batch
    return replace(speed, seconds=[each * requests / timed for each in speed.seconds])


def _total(speed: Speed) -> float:
    return sum(filter(math.isfinite, speed.seconds))
