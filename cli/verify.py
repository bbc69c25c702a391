"""`stageline verify`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stageline.cli.target import sample_for, started
from stageline.cli.terminal import out, print_json, table, working
from stageline.pipeline.analysis.verify import Comparison, verify
from stageline.pipeline.configure import configure


def main(path: Path, sample_file: Path | None, tolerance: float, as_json: bool) -> int:
    """Returns the exit status."""
    config = configure(path)
    with started(config) as pipeline, working("comparing"):
        sample = sample_for(pipeline, config, sample_file)
        verdict = verify(config, pipeline._engine, sample, tolerance)
    wrong, tolerance = verdict.first_wrong, verdict.tolerance

    if as_json:
        tensors = list(map(_as_json, verdict.comparisons))
        first = wrong and _as_json(wrong)
        print_json({"tolerance": tolerance, "first_wrong": first, "tensors": tensors})
        return bool(wrong)
    rows = table("Stage", "Device", "Tensor", numbers=("Difference",))
    for each in verdict.comparisons:
        row = each.stage or "(result)", each.device, each.tensor, _show(each)
        rows.add_row(*row, style=None if each.agrees else "red")
    out.print(rows)
    if wrong:
        where = f"stage {wrong.stage!r} ({wrong.device})" if wrong.stage else "the result"
        message = f"The first tensor to differ is {wrong.tensor!r}, in {where}: {_show(wrong)}"
        out.print(f"{message}, against a tolerance of {tolerance:g}.", style="red", soft_wrap=True)
    else:
        reference = "the bundle's stages on the CPU" if config.bundle else "the unsplit model"
        out.print(f"All agree with {reference}, within {tolerance:g} of their largest values.")
    return bool(wrong)


def _show(comparison: Comparison) -> str:
    if comparison.difference is None:
        return "random"
    return "unequal" if math.isinf(comparison.difference) else f"{comparison.difference:.1e}"


def _as_json(comparison: Comparison) -> dict[str, Any]:
    finite = comparison.difference is not None and math.isfinite(comparison.difference)
    return asdict(comparison) | ({} if finite else {"difference": _show(comparison)})
