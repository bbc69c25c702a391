"""A profile's timeline in the Trace Event Format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from itertools import count, groupby, product
from typing import Any

from stageline.pipeline.tools.profile import Profile
from stageline.pipeline.tools.timeline import Slice

Event = dict[str, Any]

_PROCESS = 1  # threads come after it, since one with its number would count as the main thread


def render_trace(profile: Profile) -> str:
    events = [event | {"pid": _PROCESS} for event in _events(profile)]
    return json.dumps({"traceEvents": events}, separators=(",", ":"))


def _events(profile: Profile) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "args": {"name": profile.plan.name}}
    batches: dict[int, dict[int, Event]] = {}  # each one's runs, by stage
    for thread, track in enumerate(profile.tracks, _PROCESS + 1):
        about = {"ph": "M", "tid": thread}
        yield about | {"name": "thread_name", "args": {"name": f"{track.name} ({track.where})"}}
        yield about | {"name": "thread_sort_index", "args": {"sort_index": thread}}
        for each in track.slices:
            yield (event := _slice(each) | {"tid": thread})
            batches.setdefault(each.batch, {})[each.stage] = event
    numbers = count(1)
    for runs, way in product(batches.values(), _ways(profile.topology.after)):
        # A stage's own batch is known by one request only, and the others' arrows break off there.
        for has_run, stages in groupby(way, key=runs.__contains__):
            if has_run and len(slices := [runs[each] for each in stages]) > 1:
                yield from _flow(next(numbers), slices)


def _ways(after: Sequence[Sequence[int]]) -> list[list[int]]:
    """Lines of stages that between them take each step once. A flow cannot fork."""
    ways: list[list[int]] = []
    for stage, following in enumerate(after):
        for each in following:
            if not (way := next((way for way in ways if way[-1] == stage), None)):
                ways.append(way := [stage])
            way.append(each)
    return ways


def _slice(each: Slice) -> Event:
    """Both ends are rounded, and not the length, so that neighbours still do not overlap."""
    start, end, compute, copy = (
        round(seconds * 1e6) for seconds in (each.start, each.end, each.compute, each.copy)
    )
    args = {"compute_us": compute, "copy_us": copy, "mode": each.mode}
    return {"ph": "X", "name": each.title, "ts": start, "dur": end - start, "args": args}


def _flow(number: int, slices: list[Event]) -> Iterator[Event]:
    """A step belongs to the slice around its time, so it goes in the middle."""
    phases = "s" + "t" * (len(slices) - 2) + "f"
    for phase, event in zip(phases, slices, strict=True):
        where = {"tid": event["tid"], "ts": event["ts"] + event["dur"] / 2, "bp": "e"}
        yield {"ph": phase, "name": "request", "cat": "request", "id": number} | where
