"""A profile as one web page, which needs no other file and no script."""

from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from stageline.cli.bench import percentiles, title
from stageline.cli.diagram import Diagram
from stageline.cli.drawing import choose_window
from stageline.cli.terminal import duration
from stageline.pipeline.planner.cutting import show_bytes
from stageline.pipeline.tools.advice import advise
from stageline.pipeline.tools.profile import Profile


class Ranking(NamedTuple):
    """The layouts that `plan` ran, as text."""

    columns: tuple[str, ...]  # after the layout's name
    rows: list[list[str]]  # the winner first
    notes: list[str]


def render_page(profile: Profile, ranking: Ranking | None = None) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(duration=duration, bytes=show_bytes, percent="{:.0%}".format)
    traffic, count = {(e.source, e.target): e for e in profile.traffic}, len(profile.stages)
    tokens = [(-1, 0), (count - 1, count)] if profile.plan.decoder else []
    return templates.get_template("page.html").render(
        profile=profile,
        ranking=ranking,
        waits={title(key): ranks for key, ranks in percentiles(profile.times).items()},
        advice=advise(profile),
        window=choose_window(profile),
        diagram=Diagram(profile.topology.sources, [*traffic, *tokens]),
        traffic=traffic,
    )
