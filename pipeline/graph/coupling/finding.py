"""The verdict on whether rows affect each other."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple


class Rows(IntEnum):
    """The three verdicts, from best to worst."""

    INDEPENDENT = 0
    IN_DOUBT = 1
    COUPLED = 2


class Finding(NamedTuple):
    """A verdict on the rows, and the reason for it."""

    rows: Rows = Rows.INDEPENDENT
    reason: str = ""


def worst(findings: Iterable[Finding]) -> Finding:
    """The worst finding, or the first of those that are equally bad."""
    return max(findings, key=lambda finding: finding.rows, default=Finding())
