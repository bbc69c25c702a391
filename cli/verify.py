"""`stageline verify`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stageline.cli.load import LoadFlags
from stageline.cli.target import kind_of, sample_for, started
from stageline.cli.terminal import out, print_json, table, working
from stageline.pipeline.config.configure import configure
from stageline.pipeline.tools.comparison import Comparison, Verdict
from stageline.pipeline.tools.verify import verify

_STYLES = {True: None, False: "red", None: "yellow"}


def main(path: Path, sample_file: Path | None, tolerance: float | None, as_json: bool) -> int:
    """Returns the exit status."""
    config = configure(path)
    LoadFlags(sample_file).check(kind_of(config))
    with started(config) as pipeline, working("comparing"):
        sample = sample_for(pipeline, config, sample_file)
        verdict = verify(pipeline, config, sample, tolerance)

    if as_json:
        print_json(
            {
                "passed": verdict.passed,
                "tolerance": max(each.tolerance for each in verdict.comparisons),
                "first_wrong": verdict.first_wrong and _as_json(verdict.first_wrong),
                "tensors": list(map(_as_json, verdict.comparisons)),
            }
        )
        return not verdict.passed
    rows = table("Stage", "Device", "Tensor", numbers=("Difference", "Tolerance"))
    for each in verdict.comparisons:
        allowed = "" if each.agrees is None else f"{each.tolerance:.3g}"
        tensor = f"{each.tensor} of {each.of}" if each.of else each.tensor
        row = each.stage or "(result)", each.device, tensor, _show(each), allowed
        rows.add_row(*row, style=_STYLES[each.agrees])
    out.print(rows)
    reference = "the bundle's stages on the CPU" if config.bundle else "the unsplit model"
    style = None if verdict.passed else "red"
    out.print(_conclusion(verdict, reference), style=style, soft_wrap=True)
    return not verdict.passed


def _conclusion(verdict: Verdict, reference: str) -> str:
    if wrong := verdict.first_wrong:
        where = f"stage {wrong.stage!r} ({wrong.device})" if wrong.stage else "the result"
        where += f" of {wrong.of}" if wrong.of else ""
        return (
            f"The first tensor to differ is {wrong.tensor!r}, in {where}: {_show(wrong)}, "
            f"against a tolerance of {wrong.tolerance:.3g}."
        )
    gaps = [each for each in verdict.comparisons if each.agrees is None]
    if blank := next((each for each in gaps if each.difference != "random"), None):
        if blank.difference == "constant":
            return (
                "Not verified: the state changes no result for this sample, so losing it would "
                "not show. Give real inputs with --sample."
            )
        return (
            f"Not verified: {blank.tensor!r} is {blank.difference} for this sample, so there was "
            "nothing to compare. Give real inputs with --sample."
        )
    if not verdict.passed:
        return "Not verified: every tensor is a random draw, so there was nothing to compare."
    widest = max(each.tolerance for each in verdict.comparisons if each.agrees)
    agree = f"agree with {reference}, within {widest:.3g} of their largest values."
    if gaps:
        return f"Random draws were not compared. Given the same draws, the other tensors {agree}"
    return f"All {agree}"


def _show(comparison: Comparison) -> str:
    if isinstance(comparison.difference, str):
        return comparison.difference
    return "unequal" if math.isinf(comparison.difference) else f"{comparison.difference:.1e}"


def _as_json(comparison: Comparison) -> dict[str, Any]:
    error = comparison.difference
    shown = error if not isinstance(error, str) and math.isfinite(error) else _show(comparison)
    return asdict(comparison) | {"difference": shown, "agrees": comparison.agrees}
