"""Measures whether `pad` pays for the winner's batches, on requests of unlike lengths."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stageline.common.arrays import Array
from stageline.common.errors import StagelineError
from stageline.pipeline.core.plan import TensorSpec
from stageline.pipeline.tools.proposal import Keys
from stageline.pipeline.tools.subject import Subject
from stageline.pipeline.tools.trial import Candidate, Trial
from stageline.pipeline.tools.workload import Requests

_WORTH = 1.05  # the gain in throughput for which it is turned on
_SHARES = np.random.default_rng(0).permutation(np.linspace(0.25, 1, 16))  # of the sample's length

log = logging.getLogger(__name__)


class Padding(NamedTuple):
    """The winner with `pad`, and how it did."""

    keys: Keys
    gain: float  # in throughput
    failure: str = ""

    @property
    def pays(self) -> bool:
        return self.gain >= _WORTH


def try_padding(subject: Subject, winner: Candidate) -> Padding | None:
    """None if it has nothing to pad.

    Only a model with a mask is tried. Without one, padding could change rare results and still pass
    the runs at the start.
    """
    keys, lengths = deepcopy(winner.keys), set[int]()
    for batching, specs, sample in _batchings(subject, winner, keys):
        varying = {spec.name: _lengths(spec, sample[spec.name]) for spec in specs}
        masked = {n for name, own in varying.items() if "mask" in name.lower() for n in own}
        if masked and batching.get("pad") is None:
            batching["pad"] = {name: 0 for name, own in varying.items() if masked & own}
            lengths |= masked
    if not lengths or subject.config.state or not isinstance(load := subject.load, Requests):
        return None
    log.info("trying `pad`")
    shorter = [_shortened(subject.plan.given, load.request, lengths, each) for each in _SHARES]
    without, padded = (Candidate(winner.proposal, own) for own in (winner.keys, keys))
    try:
        Trial(replace(load, others=shorter), "throughput").run([padded, without])
    except StagelineError as error:  # its stages may not take what is cut from the sample
        return Padding(keys, 0, str(error))
    failure = padded.failure or without.failure
    return Padding(keys, 0 if failure else without.seconds / padded.seconds, failure)


def _batchings(
    subject: Subject, winner: Candidate, keys: Keys
) -> Iterator[tuple[Keys, Sequence[TensorSpec], Mapping[str, Array]]]:
    """Each `batching` in `keys`, with its inputs. Those from within a model have no known fill."""
    if keys.get("batching") is not None and isinstance(subject.load, Requests):
        yield keys["batching"], subject.plan.given, subject.load.request
    units = [stage.unit for stage in winner.proposal.stages]
    for own, unit in zip(keys["stages"], units, strict=True):
        if "batching" in own and unit.model and units.count(unit) == 1:
            yield own["batching"], unit.model.inputs, unit.sample


def _lengths(spec: TensorSpec, array: Array) -> set[int]:
    return {array.shape[axis] for axis in _varying(spec, array)}


def _varying(spec: TensorSpec, array: Array) -> list[int]:
    """The axes after the rows that may have any size."""
    sizes = spec.shape or [None] * array.ndim
    return [axis for axis in range(1, array.ndim) if not isinstance(sizes[axis], int)]


def _shortened(
    specs: Sequence[TensorSpec], request: Mapping[str, Array], lengths: set[int], share: float
) -> dict[str, Array]:
    """Text loses its last words, and arrays the ends of the axes that have one of `lengths`."""

    def fewer_words(text: object) -> object:
        words = text.split(" ") if isinstance(text, str) else None
        return " ".join(words[: math.ceil(share * len(words))]) if words else text

    shorter = {}
    for spec in specs:
        array = request[spec.name]
        for axis in _varying(spec, array):
            if array.shape[axis] in lengths:
                array = array.take(range(math.ceil(share * array.shape[axis])), axis)
        is_text = array.dtype == object
        shorter[spec.name] = np.vectorize(fewer_words, [object])(array) if is_text else array
    return shorter
